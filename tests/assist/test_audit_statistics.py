import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit

from mpg.assist.audit_statistics import AuditAnswers, allocate_sample_sizes
from mpg.assist.calibration import compute_calibration_error, fit_correction

SIZES = np.array([90_000, 9000, 900, 100])
# Row i: the true classes of points labelled i. Most of the rarest class is labelled as class 0.
CONFUSION = np.array(
    [[0.95, 0.04, 0.005, 0.005], [0.2, 0.8, 0, 0], [0.3, 0.1, 0.6, 0], [0.1, 0, 0, 0.9]]
)


def simulate_audit(rng):
    sample_sizes = allocate_sample_sizes(SIZES, 200)
    true_classes = np.concatenate(
        [rng.choice(4, n, p=row) for n, row in zip(sample_sizes, CONFUSION)]
    )
    return AuditAnswers(
        np.arange(4).repeat(sample_sizes),
        true_classes,
        np.ones(200),
        (SIZES / sample_sizes).repeat(sample_sizes),
    )


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 10**9) | st.integers(0, 3), min_size=1), st.integers(1, 10_000))
def test_allocation_covers_every_class_within_its_size(sizes, count):
    allocated = allocate_sample_sizes(sizes := np.array(sizes), count)
    assert np.all((np.minimum(sizes, 1) <= allocated) & (allocated <= sizes))
    assert allocated.sum() == max(min(count, sizes.sum()), np.count_nonzero(sizes))


def test_intervals_cover_true_values_despite_oversampling():
    point_counts, rng = SIZES[:, None] * CONFUSION, np.random.default_rng(0)
    correct_counts = point_counts.diagonal()
    true_values = [
        correct_counts.sum() / SIZES.sum(),
        *(correct_counts / SIZES),
        *(correct_counts / point_counts.sum(axis=0)),
    ]
    is_covered, accuracies = [], []
    for answers in (simulate_audit(rng) for _ in range(150)):
        estimates = [answers.estimate_accuracy(), *map(answers.estimate_precision, range(4))]
        estimates += map(answers.estimate_recall, range(4))
        is_covered.append(
            [
                estimate.low <= true_value <= estimate.high
                for estimate, true_value in zip(estimates, true_values)
            ]
        )
        accuracies.append(estimates[0].value)
    assert np.mean(is_covered, axis=0).min() >= 0.93
    assert np.mean(accuracies) == pytest.approx(true_values[0], abs=0.005)


def test_confusion_matrix_has_true_rows_and_weighted_fractions():
    answers = AuditAnswers(
        np.array([1, 1, 5]), np.array([1, 5, 5]), np.ones(3), np.array([4.0, 4, 2])
    )
    counts, fractions = answers.compute_confusion([1, 5])
    assert counts.tolist() == [[1, 0], [1, 1]]
    assert fractions == pytest.approx(np.array([[0.4, 0], [0.4, 0.2]]))


@pytest.mark.parametrize(("slope", "offset"), [(1, 0), (0.4, -0.5), (1.5, 1), (0.1, 0.5)])
def test_fit_correction_calibrates_from_200_answers(slope, offset):
    rng, errors = np.random.default_rng(1), []
    log_odds = rng.normal(2.5, 2, 50_000)
    is_correct = rng.random(len(log_odds)) < expit(slope * log_odds + offset)
    for rows in np.arange(4000).reshape(-1, 200):
        fit = fit_correction(log_odds[rows], is_correct[rows], np.ones(200))
        errors.append(compute_calibration_error(expit(fit[0] * log_odds + fit[1]), is_correct))
    assert np.mean(errors) <= 0.05


def test_fit_correction_matches_the_accuracy_when_confidence_is_misleading():
    rng = np.random.default_rng(0)
    log_odds = rng.normal(2.5, 2, 5000)
    is_correct = rng.random(5000) < expit(-0.5 * log_odds)
    slope, offset = fit_correction(log_odds, is_correct, np.ones(5000))
    assert expit(slope * log_odds + offset).mean() == pytest.approx(is_correct.mean(), abs=0.005)


def test_fit_correction_stays_near_identity_for_few_answers():
    slope, offset = fit_correction(np.zeros(3), np.ones(3, bool), np.ones(3))
    assert slope == 1 and 0.5 < expit(offset) < 0.65
