"""PETSc preconditioners as linear maps on batches, and the choice between them."""
