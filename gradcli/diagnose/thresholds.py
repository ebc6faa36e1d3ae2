"""The numbers that decide whether there is a finding, and how severe it is.

Allowances for rounding, and limits on memory or on the length of a message, stay with the code that
uses them. `scripts/mutate` checks that a test notices a change to each number here.
"""

from typing import NamedTuple

# How long to wait, in steps or backward passes.

PATIENCE = 10
"""While a script still runs, wait for so many steps before saying that something never happens."""
HABIT = 2
"""Once a run has ended: how often something must have happened to be a habit of its loop."""
STREAK = 5
"""A gradient that was healthy must be missing, zero or vanishing for so many steps in a row."""
STREAK_OVER_EARLIER_ZEROS = 2
"""A streak of zeros must also be so many times as long as any that has ended."""
STREAK_OVER_EARLIER_GAPS = 3
"""Likewise for steps without a gradient, before the steps after them are traced."""
SHORT_RUN = 50
"""In fewer steps, a rare branch may never be taken."""
UNWRITTEN_PASSES = 3
"""Report that nothing updates the weights after so many passes without an optimizer."""
UNSTEPPED_PASSES = 500
"""While a script still runs: an optimizer may be accumulating for so long."""
MASKED_STEPS = 3
"""Report weights that move under a gradient mask once they have done so in so many steps."""
RETAINED_GROWTH_STEPS = 6
"""Report retained graphs once their number has grown in so many steps in a row."""
REBUILT_STEPS = 2
"""Report a layer that is built anew, used and dropped in so many steps."""

# NaN and Inf.

SCALER_SKIPS_AT_END = 8
"""Occasional overflows are normal under a GradScaler. Report a run that ends with so many."""
SCALER_NONFINITE_LOSSES = 3
"""Overflows in a row with a loss that is itself not finite, which no lower scale can cure."""
SMALLEST_OVERFLOW = 6e4
"""float16's limit. Smaller gradients cannot have added up to an Inf."""

# Zero gradients.

MANY_DRAWS = 64
"""A random mask that is zero in so many draws is not zero by chance."""
FEW_DROPOUT_ELEMENTS = 16
"""Dropout may well zero all of fewer elements."""
FITTED_LOSS = 1e-6
"""A loss below it has no gradient left to give."""

# Vanishing and exploding gradients.

VANISHING_RATIO = 1e-5
"""The first weight's gradient RMS, over the largest weight's."""
FADED_RATIO = 1e-2
"""What the finding names, and what must remain without the two largest drops."""
EXPLODING_RMS = 1e6
FEW_BATCH_NORM_VALUES = 4
"""Per channel. With no more, a batch normalisation explains large gradients."""
MANY_RECURRENT_STEPS = 10

# Spikes of the gradient norm.

SPIKE_WINDOW = 50
"""The steps that make the recent level."""
SPIKE_FEWEST_STEPS = 20
"""With fewer, there is no level yet."""
SPIKE_ABOVE_MEDIAN = 10
SPIKE_ABOVE_HIGHEST = 4
SPIKE_NEW_LEVEL_STEPS = 10
"""After so many high steps in a row, the jump counts as a new level."""
SPIKE_LEAST_GROWTH = 3.0
"""A spike starts at a tensor that is so many times larger than in an ordinary pass."""
SPIKE_SUBJECT_SHARE = 0.1
"""A parameter is named if it has this share of the whole gradient norm."""
SPIKE_REPLAY_SHARE = 0.1
"""Of a pass's part of the norm, which its replay must reach to count as the same spike."""

# Clipping and learning rates.

CLIP_ONLY_MEASURES = 1e4
"""A limit that is so high and never reached is there for the norm that the call returns."""
CLIP_SCALED_TOO = 16
"""A limit within this factor of a GradScaler's scale has been multiplied by it."""
RATE_COLLAPSE = 1e-3
"""A learning rate has collapsed if it is below this share of its peak."""

# Freezing.

MISSPELT_LIKENESS = 0.85
"""An attribute whose name is so similar to `requires_grad` is taken for a misspelling."""

# Ranks.

RANK_ROUNDING = 1e-6
"""Of a weight's norm. Unlike devices may round an update differently."""

# `--verify`.

TAMPERED_GAP = 1e-3
"""Between the sums of a tensor when it was saved and when backward used it."""
HOOK_SCALES_COSINE = 0.9999
"""A hook whose result is so parallel to its argument only scales the gradient."""
HOOK_FEW_NEGATIVES = 4
"""With no more negative elements, losing them all may be a mask's doing."""
SLOPE_AGREEMENT = 0.01
"""The relative gap within which a custom backward matches finite differences."""
SLOPE_ROUNDING = 0.15
"""The widest gap that a forward in half precision can explain."""
SLOPE_SETTLED = 1e-4
"""The gap between two step sizes below which finite differences are exact."""
FLAT_SHARE = 0.7
"""Of the outputs, that a nudge leaves unmoved in a function made of steps."""
QUANTISED_DISTINCT_SHARES = 0.1, 0.5
"""A quantiser's share of distinct outputs is below the first, of inputs above the second."""
STRAIGHT_THROUGH_DISTANCE = 0.2
"""Between input and output, relative to the input, for which the identity is a fair backward."""

# Whether the model learns.

FEWEST_STEPS_TO_LEARN = 20
"""Of a shorter run nothing is said. To say that it has not learned takes `SHORT_RUN` steps."""
LATE_SHARE = 0.25
"""Of the steps, at the end of the run, on which the verdict rests."""
FEWEST_LOSS_SAMPLES = 5
"""Measured passes among those steps."""
LEARNED_GAIN = 0.03
"""The share by which the loss must be below the loss with shuffled predictions."""
SURE_ERRORS = 3
"""Standard errors, by which it must be below it too."""
MAIN_LOSS_SHARE = 0.6
"""Of the whole loss, that the known losses must make up before a run is said not to learn."""
SLIGHT_LOSS_SHARE = 0.01
"""Below this share of the whole loss, a term's progress says nothing of the model's."""
POOR_LOSS, GOOD_LOSS = 0.9, 0.3
"""Times the loss of a constant prediction."""
NOTABLE_UNIT_SHARE = 0.5
"""Of a layer's units, that must be dead or saturated for a note to say so."""

# Why a run has failed.

BLOW_UP = 100
"""Times the first loss."""
LOSS_RISE, SLIGHT_LOSS_RISE = 2, 1.5
"""The factor by which a loss has clearly risen. The second suffices if the units then die."""
ONE_BAD_BATCH = 1000
"""A loss that grows so many times in one step, after calm ones, is that batch's doing."""
RATE_RISE = 1.5
"""Times the first learning rate, for a late blow-up to be blamed on the schedule."""
WHOLE_LAYER = 0.9
"""The share of a layer's units that must be dead or saturated for the layer to count as such."""
OVERSHOOT_SHARE = 0.3
"""Of the steps of a slow blow-up, in which the gradient changes its sign."""
SWEEP_UPDATES = 5
"""A rate that grows by one factor in more updates than this is a range test's."""
LARGE_UPDATE, NOTABLE_UPDATE = 0.3, 0.1
"""Of the norm of a typical weight matrix, in one step. The second suffices if a layer collapses."""
COLLAPSED_VARIETY = 0.1
"""Of how much a layer's output differed between samples at first."""
LOSS_JUMP = 4
"""Times the first loss and the usual one, after such updates."""
LARGE_INPUT, SMALL_INPUT_RANGE, LARGE_TARGET = 50, 0.02, 100
"""Magnitudes that are far from unit scale."""
SAME_UNITS = 1e-5
"""The gap between a layer's units, relative to their size, within which they are identical."""
EXPLODING_ACTIVATIONS, VANISHING_ACTIVATIONS = 10, 1e-5
"""The standard deviation of the last layer's output before the first update."""
FAR_FIRST_LOSS = 4
"""Times the loss of a constant prediction, which exploding activations must cause."""

# The arguments of a loss.

HIGHEST_LOG_PROBABILITY = 0.01
"""It allows for rounding, and for an epsilon inside the logarithm."""
SAME_TOKENS = 0.99
"""The share of labels that must equal an input token."""
COPIED_LOSS = 0.2
"""Of the first loss, below which a model is taken to copy its input."""
UNEVEN_LABELS = 1.25
"""Between the most and the fewest labels of the micro-batches in a step."""

# `--probe`.

FITS_ONE_BATCH, FITS_IN_PART = 0.1, 0.5
"""Of the first loss on that batch."""
BETTER_RATE = 0.8
"""Of the loss at the run's own rate, and of the loss with other inputs."""
SAME_LOSS = 1e-3
"""The relative change within which a loss does not depend on the input."""
EVAL_GAP = 0.5
"""Of the first loss, by which the loss in eval mode may be higher."""


# Two runs under `diff --run`. A gap is the norm of a difference, over the larger norm.


class RoundingLimits(NamedTuple):
    """What rounding does to the gradients of one dtype."""

    usual: float  # the most that two ways to compute one step on the same weights differ by
    of_a_kink: float  # the most that it adds in a single step by crossing a kink
    hides_faults: float  # from this gap on, a real difference could not be told from it
    of_loss: float


ROUNDING = {
    "bfloat16": RoundingLimits(0.05, 0.2, 0.05, 4e-3),
    "float16": RoundingLimits(0.01, 0.1, 0.03, 5e-4),
    "tf32": RoundingLimits(0.01, 0.1, 0.03, 5e-4),
    "float32": RoundingLimits(1e-4, 0.02, 0.01, 5e-6),
    "float64": RoundingLimits(1e-9, 1e-4, 0.01, 1e-11),
}
"""The coarsest in use decides."""

ROUNDING_MEMORY = 20  # steps, whose largest gap is the noise
ROUNDING_SETTLED = 5  # steps, after which that noise replaces the dtype's usual gap
STANDS_OUT = 2.0  # times the noise
JUMP = 30  # times the noise; a kink can do that, but seldom
BEYOND_ANY_JUMP = 1000  # times the noise; the largest jump that was seen from rounding is 231
GROSS_GAP = 0.3  # no jump from rounding ends as high
GAP_LASTS = 0.25  # the share of a gap that the next steps must keep
SIGNIFICANT_SHARE = 1e-3  # of the whole gradient; a smaller one may be nothing but rounding
SAME_WEIGHTS = 1e-5
SAME_DATA = 1e-5
SAME_SETTING = 1e-6
SAME_UPDATE = 1e-3
CONSTANT_FACTOR = 0.1  # the share of the gap that may remain when one factor is taken out
