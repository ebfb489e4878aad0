"""Default thresholds of the pseudo-label filters. This module does not import torch."""

PPF_THRESHOLD = 0.9  # the minimum confidence that PPF keeps: MPG's τ
STRICT_THRESHOLD = 0.95  # CW-BASS v2's τ: the confidence whose precision the gate tests
PLF_ENTROPY_LIMIT = 0.73  # as a fraction of log K: MPG's 2.7 bits at K = 13 classes
