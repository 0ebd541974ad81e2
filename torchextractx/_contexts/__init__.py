"""The objects that user code holds: `ExtraContext`, what takes its place when none is open or
under FX, and the module-first calls such as `add_loss(self, ...)`."""
