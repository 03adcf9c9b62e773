"""Refits a matrix to make up for the errors of those that were quantised before it (asymmetric calibration).

Its inputs are then no longer the exact model's. Ridge regression finds the weights that take the inputs that it now
gets to the outputs that it had.
"""

import torch
from torch import Tensor

# Other text drives other inputs, in other patterns. So each one's mean square gains these shares:
_DAMPING = 0.5  # of their median,
_SHRINKAGE = 0.4  # and of itself.


class LeastSquares:
    def __init__(self, matrix: Tensor, of_outputs: bool) -> None:
        """`of_outputs` tells whether `add` gets the errors of the matrix's outputs, or of its inputs."""
        rows, columns = matrix.shape
        self._matrix, self._of_outputs = matrix, of_outputs
        self._gram = torch.zeros(columns, columns, device=matrix.device)
        self._products = torch.zeros(columns, rows if of_outputs else columns, device=matrix.device)

    def add(self, inputs: Tensor, errors: Tensor) -> None:
        """Both are FP32 [token, channel]. An error is the exact model's value less the quantised one's."""
        self._gram.addmm_(inputs.T, inputs)
        self._products.addmm_(inputs.T, errors)

    def is_sound(self) -> bool:
        finite = self._gram.isfinite().all() and self._products.isfinite().all()
        return bool(finite and self._gram.diagonal().median() > 0)

    def solve(self) -> tuple[Tensor, Tensor]:
        """The refitted matrix, and the damped Hessian of its squared error. It uses up the sums."""
        median = self._gram.diagonal().median()
        hessian = self._gram.div_(median)
        hessian.diagonal().mul_(1 + _SHRINKAGE).add_(_DAMPING)
        change = torch.cholesky_solve(self._products.div_(median), torch.linalg.cholesky(hessian)).T
        if not self._of_outputs:
            change = self._matrix.float() @ change
        return (self._matrix + change).to(self._matrix.dtype), hessian
