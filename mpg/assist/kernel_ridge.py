"""Kernel ridge regression on class indicators, with a bounded number of kernel centres."""

import numpy as np
from scipy.linalg import cho_solve, cholesky, solve_triangular

from mpg.assist.embedding import GEOMETRY_WEIGHT
from mpg.threads import THREAD_COUNT, map_in_threads

KERNEL_RATE = 0.7
RIDGE = 0.25
MAX_CENTRES = 1024  # prediction time is proportional to their number
JITTER = 1e-3  # keeps the system positive definite when two examples share a patch
CHUNK_ROWS = 256  # their kernel values fit in the level 2 cache


class KernelRidge:
    """Scores K classes from embeddings. A class scores about 1 more than others at its examples."""

    def __init__(
        self,
        embeddings: np.ndarray,
        targets: np.ndarray,
        weights: np.ndarray,
        is_centre: np.ndarray | None = None,
        *,
        rate: float = KERNEL_RATE,
        squared_length: float = 1 + GEOMETRY_WEIGHT**2,
        max_centres: int = MAX_CENTRES,
    ) -> None:
        """Fit (N, K) `targets` with (N,) `weights`, on embeddings of equal `squared_length`.

        The kernel is exp(-`rate` * squared distance). The centres are the rows in the mask
        `is_centre`, or all rows. Past `max_centres` of them, an even subset serves. All rows are
        still fitted.
        """
        candidates = np.arange(len(embeddings)) if is_centre is None else np.flatnonzero(is_centre)
        centre_count = min(len(candidates), max_centres)
        centre_rows = candidates[np.arange(centre_count) * len(candidates) // centre_count]
        self.centres = embeddings[centre_rows]  # (M, D)
        self._scaled_centres = self.centres.T * np.float32(2 * rate)
        self._kernel_scale = np.exp(-2 * rate * squared_length)
        self._targets, self._weights = targets, weights
        self._kernel = self._compute_kernel(embeddings).astype(np.float64) * self._kernel_scale
        scaled_kernel = self._kernel * np.sqrt(weights)[:, None]
        system = scaled_kernel.T @ scaled_kernel + RIDGE * self._kernel[centre_rows]
        system[np.diag_indices(centre_count)] += JITTER
        self._factor = cholesky(system, check_finite=False)  # upper triangular
        moments = self._kernel.T @ (weights[:, None] * targets)
        self._coefficients = cho_solve((self._factor, False), moments, check_finite=False)  # (M, K)

    def compute_held_out_scores(self) -> np.ndarray:
        """Return the (N, K) scores that each fitted row would get from a fit without it."""
        whitened = solve_triangular(self._factor, self._kernel.T, trans="T", check_finite=False)
        leverage = (self._weights * np.einsum("mn,mn->n", whitened, whitened))[:, None]
        fitted_scores = self._kernel @ self._coefficients
        return ((fitted_scores - leverage * self._targets) / (1 - leverage)).astype(np.float32)

    def predict_scores(self, embeddings: np.ndarray) -> np.ndarray:
        """Return the (N, K) scores of (N, D) `embeddings`."""
        coefficients = (self._coefficients * self._kernel_scale).astype(np.float32)
        scores = np.empty((len(embeddings), coefficients.shape[1]), np.float32)

        def predict_chunks(thread_index: int) -> None:
            """Score every `THREAD_COUNT`-th chunk of rows."""
            for start in range(0, len(embeddings), CHUNK_ROWS)[thread_index::THREAD_COUNT]:
                rows = slice(start, start + CHUNK_ROWS)
                scores[rows] = self._compute_kernel(embeddings[rows]) @ coefficients

        list(map_in_threads(predict_chunks, range(THREAD_COUNT)))
        return scores

    def _compute_kernel(self, embeddings: np.ndarray) -> np.ndarray:
        """Return the (N, M) Gaussian kernel divided by `_kernel_scale`.

        Since all lengths are equal, it depends only on dot products.
        """
        exponents = embeddings @ self._scaled_centres
        return np.exp(exponents, out=exponents)
