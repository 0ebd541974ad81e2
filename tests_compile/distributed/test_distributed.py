import pytest

from tests.distributed.wrapped import DDP_OPTIONS, FSDP_SETTINGS, OBJECTIVES, train
from tests.helpers.distributed import dtensors, pipeline, unused_dtensor_term

pytestmark = pytest.mark.needs_torch(2, 11)


@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("setting", [*DDP_OPTIONS, *FSDP_SETTINGS])
@pytest.mark.parametrize("compiled", ["blocks", "whole"])
def test_gradients_match_the_twin_without_recompiling(ranks, compiled, setting, objective):
    ranks(train, setting, objective, compiled)


@pytest.mark.parametrize(
    ("setting", "compiled"), [("ddp find_unused", "inside"), ("ddp", "whole"), ("fsdp", "blocks")]
)
def test_inductor(ranks, setting, compiled):
    ranks(train, setting, "joint", compiled, "inductor")


def test_compiled_pipeline_stages(ranks):
    ranks(pipeline, "Schedule1F1B", "aot_eager")


def test_dtensor_terms_in_a_graph(ranks):
    ranks(dtensors, True)


def test_a_dtensor_term_that_is_left_out_changes_no_gradient(ranks):
    ranks(unused_dtensor_term)
