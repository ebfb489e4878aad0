"""The preview of a whole project: its labels as training examples, and predictions by block."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from scipy.spatial import cKDTree

from mpg.assist.borders import sharpen_borders
from mpg.assist.counterexamples import CANDIDATE_COUNT, find_rare_classes, select_counterexamples
from mpg.assist.embedding import DIMENSION_COUNT, PatchEmbedding
from mpg.assist.examples import Examples
from mpg.assist.image_head import Embeddings
from mpg.assist.preview import Preview
from mpg.errors import TrainingError
from mpg.geometry.halo import NEIGHBOUR_TILE_POINT
from mpg.geometry.patches import Patches
from mpg.geometry.working_set import Block, BlockFiles
from mpg.imaging.feature_store import CHANNEL_COUNT
from mpg.project import NO_CLASS, Labels, Origin, Snapshot
from mpg.project.labels import PAINTED_CLICK_ORIGIN, PAINTED_ORIGINS
from mpg.threads import map_in_threads
from mpg.workflows.learning.preparation import PreparedScans
from mpg.workflows.model_store import ModelCard
from mpg.workflows.requests import Effort
from mpg.workflows.settings import check_two_classes, find_starting_model


@dataclass(frozen=True, eq=False)
class BlockPreview:
    """Holds the preview's prediction for one block. Classes index `ProjectPreview.class_ids`."""

    block: Block
    voxel_slice: slice  # the indices of the block's own voxels in its scan
    patches: Patches
    probabilities: np.ndarray  # (P, K)
    is_corrected: np.ndarray  # (P,) the patches in which a click overrides the classifiers
    labelled_voxels: np.ndarray  # the voxels that hold examples
    classes: np.ndarray  # the classes of those examples
    image_features: np.ndarray | None  # (P, C), if they are on and computed
    image_scores: np.ndarray | None  # (P, K), if the image head was used
    image_embeddings: np.ndarray | None  # (P, D), likewise

    @cached_property
    def owned_patch_indices(self) -> np.ndarray:
        """Return the patch index of each of the block's own voxels."""
        return self.patches.patch_of_voxel[self.block.is_own]

    def get_label_overrides(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices, among the block's own voxels, and classes that override any model.

        These voxels contain an example, or are in a corrected patch, or in one whose examples
        disagree. There, each voxel takes the class of the nearest example.
        """
        block, patch_of_voxel = self.block, self.patches.patch_of_voxel
        voxels, classes = self.labelled_voxels, self.classes
        # A patch appears here once for each distinct class among its examples.
        patches = np.unique(np.column_stack([patch_of_voxel[voxels], classes]), axis=0)[:, 0]
        conflicting_patches = patches[1:][np.diff(patches) == 0]
        if len(conflicting_patches):
            members = np.flatnonzero(np.isin(patch_of_voxel, conflicting_patches, kind="table"))
            _, nearest = cKDTree(block.positions[voxels]).query(block.positions[members])
            voxels, classes = np.append(members, voxels), np.append(classes[nearest], classes)
        if self.is_corrected.any():
            members = np.flatnonzero(self.is_corrected[patch_of_voxel])
            member_classes = self.probabilities[patch_of_voxel[members]].argmax(axis=1)
            voxels, classes = np.append(members, voxels), np.append(member_classes, classes)
        is_own = block.is_own[voxels]
        return np.searchsorted(np.flatnonzero(block.is_own), voxels[is_own]), classes[is_own]


class ProjectPreview:
    """Trains the preview on a snapshot's labels and on the examples of its starting model."""

    def __init__(
        self, snapshot: Snapshot, scans: PreparedScans, *, use_project_sample: bool = True
    ) -> None:
        """Collect the examples. Raises `LabelError` if they have fewer than two classes.

        Without `use_project_sample`, the class prior comes from the starting model, so a scan's
        prediction does not depend on the project's other scans.
        """
        self.snapshot, self.scans, self._use_project_sample = snapshot, scans, use_project_sample
        model_directory = find_starting_model(snapshot)
        self._starting_card = ModelCard.load(model_directory) if model_directory else None
        if not scans.entries:
            check_two_classes([], snapshot.scheme)
        self._feature_names = names = scans[min(scans.entries)].blocks[0].patches.feature_names
        self.labels: dict[int, Labels] = {}  # by scan; in the order of the first `examples`
        features, class_ids, is_click, is_painted = [], [], [], []
        for scan_id in scans.sorted_ids:
            if len(labels := snapshot.labels[scan_id]):
                is_usable, rows = scans.get_features(scan_id, labels.point_indices)
                self.labels[scan_id] = labels = labels[is_usable]
                features += [rows[is_usable]]
                class_ids += [labels.class_id]
                is_click += [np.isin(labels.origin, (Origin.CLICK, PAINTED_CLICK_ORIGIN))]
                is_painted += [np.isin(labels.origin, PAINTED_ORIGINS)]
        self._first_row = dict(zip(self.labels, np.cumsum([0, *map(len, class_ids)])))
        if card := self._starting_card:
            inherited_ids = snapshot.scheme.resolve_ids(np.array(card.class_ids)[card.classes])
            has_class = inherited_ids != NO_CLASS
            features += [self._match_columns(card.features[has_class])]
            class_ids += [inherited_ids[has_class]]
            is_click += [card.is_click[has_class]]
            stored_flags = np.zeros_like(has_class) if card.is_painted is None else card.is_painted
            is_painted += [stored_flags[has_class]]
        self.class_ids, classes = np.unique(
            np.concatenate([np.empty(0, np.uint16), *class_ids]), return_inverse=True
        )
        check_two_classes(self.class_ids.tolist(), snapshot.scheme)
        self._example_features = np.concatenate(features)  # image features included
        self.examples = Examples(
            np.ascontiguousarray(self._example_features[:, : len(names)]),
            classes,
            np.concatenate(is_click),
            np.concatenate(is_painted),
            names,
        )
        self._add_counterexamples()
        scans.embedding_cache.start_pass()
        self._classifiers: dict[tuple[str, ...], Preview] = {}
        self._embeddings: dict[Preview, tuple[PatchEmbedding, Embeddings]] = {}

    def _add_counterexamples(self) -> None:
        """Append pseudo-labelled examples from each scan that has the only clicks of a class."""
        examples, geometric_count = self.examples, len(self._feature_names)
        features, classes = [self._example_features], [examples.classes]
        is_rare = find_rare_classes(examples.classes)[examples.classes] & examples.is_click
        for scan_id, labels in self.labels.items():
            rows = slice(self._first_row[scan_id], self._first_row[scan_id] + len(labels))
            if not is_rare[rows].any():
                continue
            is_in_scan = np.zeros(len(is_rare), bool)
            is_in_scan[rows] = True
            is_new = is_rare[rows] & ~np.isin(examples.classes[rows], examples.classes[~is_in_scan])
            if is_new.any() and not is_in_scan.all():
                candidates = self._sample_block(scan_id, labels.point_indices[is_new][:1])
                selected, pseudo_labels = select_counterexamples(
                    examples,
                    is_in_scan,
                    candidates[:, :geometric_count],
                    self.scans[scan_id].missing_attributes,
                )
                features.append(candidates[selected])
                classes.append(pseudo_labels)
        if added_count := sum(map(len, classes[1:])):
            self._example_features = np.concatenate(features)
            self.examples = Examples(
                np.ascontiguousarray(self._example_features[:, :geometric_count]),
                np.concatenate(classes),
                np.pad(examples.is_click, (0, added_count)),
                np.pad(examples.is_painted, (0, added_count)),
                examples.feature_names,
            )

    def _sample_block(self, scan_id: int, point: np.ndarray) -> np.ndarray:
        """Return about `CANDIDATE_COUNT` feature rows of the block with the (1,) index `point`."""
        block = self.scans[scan_id].find_owning_blocks(point)[0].block
        points = block.point_indices[block.is_own]
        points = np.sort(points[:: 1 + len(points) // CANDIDATE_COUNT])
        return self.scans.get_features(scan_id, points)[1]

    def _match_columns(self, stored_rows: np.ndarray) -> np.ndarray:
        """Return a model's feature rows with image columns if and only if the scans' have them."""
        geometric_count = len(self._feature_names)
        if stored_rows.shape[1] not in (geometric_count, geometric_count + CHANNEL_COUNT):
            raise TrainingError(
                f"The model in {find_starting_model(self.snapshot)} is damaged: its examples do "
                f"not have the expected {geometric_count} features. Copy it again."
            )
        column_count = geometric_count + CHANNEL_COUNT * self.scans.uses_images
        stored_rows = stored_rows[:, :column_count]
        return np.pad(stored_rows, ((0, 0), (0, column_count - stored_rows.shape[1])))

    @cached_property
    def feature_sample(self) -> np.ndarray:
        """Return the (N, F) uniform sample of features from which the class prior is estimated."""
        if self._starting_card and not self._use_project_sample:
            return self._match_columns(self._starting_card.feature_sample)
        return self.scans.sample_features()

    def get_classifier(self, scan_id: int) -> Preview:
        """Return the classifier for the attributes that the scan has, fitting it on first use."""
        missing_attributes = self.scans[scan_id].missing_attributes
        if missing_attributes not in self._classifiers:
            self._classifiers[missing_attributes] = self._fit_classifier(missing_attributes)
        return self._classifiers[missing_attributes]

    def _fit_classifier(self, missing_attributes: tuple[str, ...]) -> Preview:
        """Fit a classifier, with an image head if enough examples have image features."""
        names = self._feature_names
        bases = self.scans.embedding_cache.get_bases(self.feature_sample, names, missing_attributes)
        embeddings = bases.embed_examples(self.examples, self._example_features[:, len(names) :])
        classifier = Preview(
            self.examples,
            bases.features,
            missing_attributes,
            embeddings,
            lambda: bases.geometry_basis,
        )
        if embeddings:
            self._embeddings[classifier] = bases.patch_basis, embeddings
        return classifier

    def get_example_embeddings(self) -> np.ndarray:
        """Return the examples' (N, D) embeddings times their image head's weight, or zeros."""
        weighted = np.zeros((len(self.examples.classes), DIMENSION_COUNT), np.float32)
        for classifier, (_, embeddings) in self._embeddings.items():
            if head := classifier.image_head:
                weighted[embeddings.example_rows] = embeddings.examples * head.blend_weight
        return weighted

    def predict_blocks(self, scan_id: int) -> Iterator[BlockPreview]:
        """Yield the preview's prediction for each block of the scan."""
        for files in self.scans[scan_id].blocks:
            yield self.predict_block(scan_id, files)

    def predict_block(self, scan_id: int, files: BlockFiles) -> BlockPreview:
        """Return the preview's prediction for one block of the scan."""
        block, patches, classifier = files.block, files.patches, self.get_classifier(scan_id)
        rows, voxels = self._find_block_examples(scan_id, block)
        scores, embeddings = None, None
        if basis := classifier.geometry_basis:
            embeddings = self.scans.embedding_cache.embed_block(basis, files)
        elif head := classifier.image_head:
            patch_basis, _ = self._embeddings[classifier]
            embeddings = self.scans.embedding_cache.embed_block(patch_basis, files)
            scores = None if embeddings is None else head.predict_scores(embeddings)
        probabilities, is_corrected = classifier.predict_probabilities(
            patches, patches.patch_of_voxel[voxels], rows, scores, embeddings
        )
        classes = self.examples.classes[rows]
        return BlockPreview(
            block,
            files.voxel_slice,
            patches,
            probabilities,
            is_corrected,
            voxels,
            classes,
            self.scans.get_image_features(files),
            scores,
            None if scores is None else embeddings,
        )

    def sharpen_borders(self, scan_id: int, preview: BlockPreview) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of the block's N own border voxels, and their (N, K) probabilities."""
        classifier, block, patches = self.get_classifier(scan_id), preview.block, preview.patches
        refinement = classifier.border_refinement
        refine_voxels = partial(
            classifier.refine_voxels, refinement, block, patches, preview.image_scores
        )
        voxels, probabilities = sharpen_borders(
            patches, preview.probabilities, block.is_own, refine_voxels, refinement.blend_weight
        )
        return np.searchsorted(np.flatnonzero(block.is_own), voxels), probabilities

    def _find_block_examples(self, scan_id: int, block: Block) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows and voxels of the examples in `block`, including other tiles' halo."""
        working_set, labels = self.scans[scan_id], self.labels.get(scan_id, Labels())
        found, voxels = block.find_voxels(working_set.compute_keys(labels.point_indices))
        rows = self._first_row.get(scan_id, 0) + found
        if (pin := self.snapshot.get_pin(scan_id)) and pin.field:  # the field is under review
            is_trusted = labels.origin[found] != Origin.IMPORTED
            rows, voxels = rows[is_trusted], voxels[is_trusted]
        neighbour_ids = [entry.id for entry in self.scans.get_neighbours(scan_id)]
        for neighbour_id in neighbour_ids:
            if neighbour_id not in self.labels:
                continue
            keys = working_set.compute_neighbour_keys(
                self.scans[neighbour_id].scan, self.labels[neighbour_id].point_indices
            )
            found, neighbour_voxels = block.find_voxels(keys)
            is_halo = block.point_indices[neighbour_voxels] == NEIGHBOUR_TILE_POINT
            rows = np.append(rows, self._first_row[neighbour_id] + found[is_halo])
            voxels = np.append(voxels, neighbour_voxels[is_halo])
        is_click = self.examples.is_click[rows]
        is_kept = is_click | ~np.isin(voxels, voxels[is_click])  # a click overrides a stroke
        return rows[is_kept], voxels[is_kept]

    def create_model_card(self, effort: Effort, seed: int) -> ModelCard:
        """Return the metadata and examples that a saved model needs to rebuild this preview."""
        scans = set(self._starting_card.scans if self._starting_card else ())
        # If the starting model lists no scans, a list would omit its examples' scales.
        if scans or not self._starting_card:
            scans.update(map_in_threads(self.scans.measure_training_scan, self.labels))
        return ModelCard(
            scheme=self.snapshot.scheme,
            class_ids=self.class_ids.tolist(),
            voxel_size=self.scans.voxel_size,
            effort=effort,
            seed=seed,
            features=self._example_features,
            classes=self.examples.classes,
            is_click=self.examples.is_click,
            is_painted=self.examples.is_painted,
            feature_sample=self.feature_sample,
            scans=tuple(sorted(scans)),
            has_image_features=self.scans.uses_images,
        )
