"""The bytes that one process needs: all the time, and on top of that in a pass.

The factors here are upper bounds, which `benchmarks/memory.py` checks on whole steps.
"""

from dataclasses import dataclass, field
from functools import cached_property

from treadle.lm.learner.advantages import AdvantageEstimator
from treadle.lm.learner.loss import Objective
from treadle.lm.learner.optimiser import PIECE_WEIGHTS
from treadle.lm.learner.tensor_parallel import split_styles
from treadle.lm.memory.sizes import ModelSizes
from treadle.lm.model.attention import flash, tiles
from treadle.lm.model.hardware import Hardware
from treadle.lm.model.head import CHUNK_LOGITS
from treadle.lm.model.kernels.quantised import quantised_bytes
from treadle.lm.model.loading import ModelFiles
from treadle.lm.model.recurrent.layout import CHUNK_TOKENS
from treadle.lm.model.saving import PART_WEIGHTS
from treadle.lm.settings import LearnerSettings
from treadle.runtime.storage.shards import FILE_BYTES
from treadle.runtime.system.machine import ProcessRole

FLOAT32 = 4  # bytes
MOMENTS = 2 * FLOAT32  # AdamW's, for each trained weight
# A layer keeps about this many times the inputs and outputs of its products for the backward pass,
# and its norms keep this many bytes for each number of their inputs.
KEPT_FACTOR = 1.3
NORM_BYTES = 8
# At the worst moment, the head holds so many chunks of float32 logits.
LIVE_CHUNKS = 8
# Drawing a token makes so many copies of its row of logits, and CUDA graphs keep so many more.
DRAWING_COPIES = 4
GRAPH_COPIES = 2
# For each pair of a query's head and a key: with all scores in memory, and with only a mask.
SCORE_BYTES = 20
MASK_BYTES = 4


@dataclass(frozen=True)
class Needs:
    """What one process does with one model, and the memory that this takes."""

    files: ModelFiles
    hardware: Hardware
    role: ProcessRole
    learner: LearnerSettings | None  # the run's, also in a process that only samples
    longest: int  # the tokens of the longest prompt with its reply
    teacher: ModelFiles | None = None
    has_server: bool = False  # which samples in place of the built-in engine
    # By the adapter's rank. Counting is slow, so a changed copy of these needs shares the counts.
    counted: dict[int, ModelSizes] = field(default_factory=dict, compare=False)

    @property
    def sizes(self) -> ModelSizes:
        """Return the model's sizes."""
        rank = self.learner.lora_rank if self.learner else 0
        if rank not in self.counted:
            self.counted[rank] = ModelSizes.of(self.files, self.learner)
        return self.counted[rank]

    @property
    def learns(self) -> bool:
        """Say whether this process has a learner."""
        return self.learner is not None and self.role.learns

    @property
    def has_adapter(self) -> bool:
        """Say whether an adapter is trained, and not all weights."""
        return self.learner is not None and bool(self.learner.lora_rank or self.files.adapter)

    @property
    def has_coarse_weights(self) -> bool:
        """Say whether this is a learner that would send whole float32 models to its workers.

        A deterministic run must learn the same in one process, where nothing is sent.
        """
        role = self.role
        sends_weights = role.learns and not role.samples and not role.deterministic
        is_large = self._itemsize == FLOAT32 and not self.has_adapter
        return sends_weights and is_large and role.tensor_parallel == 1

    @property
    def _itemsize(self) -> int:
        return self.hardware.dtype.itemsize

    # What a process holds all the time.

    @property
    def frozen_bytes(self) -> int:
        """Return the size of the weights that are not trained."""
        sizes = self.sizes
        frozen = sizes.weights if self.has_adapter else sizes.weights - sizes.trained_weights
        if not self.files.bits:
            return self._itemsize * frozen
        small = sizes.quantisable_weights
        return self._itemsize * (frozen - small) + quantised_bytes(small, self.files.bits)

    @property
    def model_bytes(self) -> int:
        """Return the size of one version of the model, as it is sampled."""
        return self.frozen_bytes + self._itemsize * self.sizes.trained_weights

    @property
    def moment_bytes(self) -> int:
        """Return the size of this rank's part of the optimiser's state."""
        return int(MOMENTS * self._stepped_weights * self._rank_share)

    @property
    def resident_bytes(self) -> int:
        """Return the size of the weights, their copies and gradients, and the moments."""
        role = self.role
        total = self.frozen_bytes + self._reference_bytes
        # Each is stepped in float32, and has a gradient in float32.
        total += 2 * FLOAT32 * self._stepped_weights
        if self._itemsize < FLOAT32 and role.ranks == 1:
            # The learner computes with a rounded copy.
            total += self._itemsize * self._stepped_weights
        if self.learns and self.has_coarse_weights:
            total += FLOAT32 * self.sizes.trained_weights
        if self.hardware.device.type == "cpu" or (role.samples and role.learns):
            total += self._version_bytes
        elif role.samples:
            # Versions arrive in main memory, and the newest is copied to the device.
            total += self._itemsize * self.sizes.trained_weights
        return int(total * self._rank_share) + self.moment_bytes

    @cached_property
    def _rank_share(self) -> float:
        """Return the share of the weights that one rank holds."""
        role = self.role
        if role.tensor_parallel == 1:
            return 1 / role.ranks
        # What tensor parallelism does not split is held by each rank of a group.
        styles = split_styles(self.files.skeleton(), role.tensor_parallel)
        split = sum(weight.numel() for module in styles for weight in module.parameters())
        unsplit = self.sizes.weights - split
        return (split + role.tensor_parallel * unsplit) / self.sizes.weights / role.ranks

    @property
    def _version_bytes(self) -> int:
        role = self.role
        versions = role.versions
        if role.samples and role.learns and versions == 1:
            # A version that the learner does not share is made while the last is still in use.
            versions = 0 if role.shares_weights else 2
        return versions * self._itemsize * self.sizes.trained_weights

    @cached_property
    def _stepped_weights(self) -> int:
        if not (self.learner and self.learns):
            return 0
        # A critic is trained like the policy.
        has_critic = AdvantageEstimator(self.learner, 1).needs_values
        return (2 if has_critic else 1) * self.sizes.trained_weights

    @cached_property
    def _reference_bytes(self) -> int:
        if not (self.learner and self.learns):
            return 0
        if self.teacher:
            return Needs(self.teacher, self.hardware, self.role, None, self.longest).frozen_bytes
        if Objective(self.learner).needs_reference:
            return self._itemsize * self.sizes.trained_weights
        return 0

    # What a pass adds.

    @property
    def cache_per_token(self) -> int:
        """Return the size of one token's keys and values."""
        return self._itemsize * self.sizes.cached

    @property
    def least_cache_bytes(self) -> int:
        """Return the cache in which the longest episode fits. A hybrid's states take half of it."""
        keys = self.longest * self.cache_per_token
        if not self.sizes.state:
            return keys
        return 2 * max(keys, FLOAT32 * self.sizes.state)

    @property
    def layer_per_token(self) -> int:
        """Return what one layer keeps of one token for the backward pass."""
        sizes = self.sizes
        products = int(KEPT_FACTOR * self._itemsize * sizes.layer_activations)
        # A recurrent layer has a state for each chunk of tokens, with a gradient.
        states = 2 * FLOAT32 * sizes.state // sizes.layers // CHUNK_TOKENS
        return products + states + NORM_BYTES * sizes.norms * sizes.width

    @property
    def kept_per_token(self) -> int:
        """Return what a token takes in a pass that keeps all activations."""
        return (self.sizes.layers + 1) * self.layer_per_token

    @property
    def recomputed_per_token(self) -> int:
        """Return the same for a pass that keeps the layers' inputs, and one layer at a time."""
        return self.sizes.layers * self._itemsize * self.sizes.width + 2 * self.layer_per_token

    @property
    def logits_per_row(self) -> int:
        """Return the size of one token's logits."""
        return FLOAT32 * self.sizes.vocabulary

    @property
    def prefill_per_token(self) -> int:
        """Return what a prompt's token takes in the sampler, which frees each result after use."""
        return self.layer_per_token * 2 // 3

    def attention_workspace(self, *, with_gradients: bool) -> int:
        """Return what attention takes on a GPU, beside what grows with a pass's tokens."""
        sizes = self.sizes
        pairs = max(tiles.MAX_BATCH_COST["gpu"], 2 * tiles.TILE_QUERIES * self.longest)
        if sizes.has_unfused_attention:
            return pairs * sizes.heads * SCORE_BYTES
        masks = pairs * sizes.heads // sizes.key_heads * MASK_BYTES
        # Flash attention works on copies of the keys and values.
        per_number = self._itemsize * sizes.key_heads
        if with_gradients:
            # Those and their gradients are also in float32, and begin as one for each head.
            per_number = 3 * FLOAT32 * sizes.key_heads + self._itemsize * sizes.heads
        return max(masks, flash.LEAST_CALL_KEYS * 2 * sizes.head_dim * per_number)

    @property
    def learning_workspace(self) -> int:
        """Return what a GPU's backward pass and optimiser take, whatever the number of tokens."""
        sizes = self.sizes
        # The head's gradient is kept until the embeddings have theirs, since the two may be tied.
        head_gradient = 0 if self.has_adapter else self._itemsize * sizes.vocabulary * sizes.width
        # Each chunk of logits gives another such gradient, which is added to it.
        in_head = LIVE_CHUNKS * FLOAT32 * CHUNK_LOGITS + 2 * head_gradient
        in_layer = self.attention_workspace(with_gradients=True)
        outer = 0
        if self.role.ranks > 1:
            # A rank gathers what is outside the layers, this layer and the next. Gradients are
            # made whole, and are reduced in float32.
            reduced = 0 if self.has_adapter else self._itemsize + FLOAT32
            outer = self._itemsize * sizes.outer_weights
            in_layer += (3 * self._itemsize + reduced) * sizes.layer_weights
        optimiser = (MOMENTS + FLOAT32) * PIECE_WEIGHTS
        return outer + head_gradient + max(in_head, in_layer, optimiser)

    # What is not on the device.

    @property
    def host_bytes(self) -> int:
        """Return the main memory that a process with a GPU needs, without any moments there."""
        sizes = self.sizes
        total = 0
        if not (self.role.samples and self.role.learns):
            total += self._version_bytes // self.role.ranks
        if self.has_server:
            # It sleeps there, and gets new weights there.
            total += self.model_bytes + self._itemsize * sizes.trained_weights
        if not self.learns:
            return total
        if self.role.ranks > 1:
            # The first rank gathers the model to export it.
            total += self.model_bytes
        # A part of the model is made float32, and writing may copy it twice more.
        largest = max(PART_WEIGHTS, sizes.layer_weights, sizes.vocabulary * sizes.width)
        part = 3 * FLOAT32 * min(sizes.weights, largest)
        return total + max(part, 2 * min(FILE_BYTES, self.checkpoint_bytes))

    @property
    def checkpoint_bytes(self) -> int:
        """Return the size of one checkpoint on the disk."""
        return (FLOAT32 + MOMENTS) * self._stepped_weights

    @property
    def export_bytes(self) -> int:
        """Return the size of the run's model on the disk. A merged adapter makes it float32."""
        return (FLOAT32 if self.has_adapter else self._itemsize) * self.sizes.weights
