"""Names that existing checkpoints and model files contain, which must never change."""

from mpg.method.model import PrototypeNetwork, _get_stored_key
from mpg.method.recipes import STANDARD
from mpg.method.unet import SMALL


def test_recipe_identity_matches_stored_checkpoints():
    assert STANDARD.with_total_steps(1200).format_identity() == (
        "Recipe(architecture=Architecture(stem_width=32, stem_kernel=1, planes=(32, 48, 64, 48, "
        "32, 32), blocks=(1, 1, 1, 1, 1, 1), momentum=0.1, block_momentum=0.1), "
        "inputs='features', optimiser='adamw', learning_rate=0.01, weight_decay=0.02, "
        "weights=Weights(clicks=0.05, consistency=1, masked=0.2, contrastive=0.05, ppf=0.05, "
        "plf=0.25, seeds=2), steps=(400, 800), epochs=20, voxels=1200000, crops=4, "
        "crop_voxels=3000, mask_cells=4, tilt=0.0, thinning=0.0, balance=0.5, masked_every=4, "
        "views=4, network_share=0.5, refined=True, ppf_threshold=0.9, plf_entropy_limit=0.73, "
        "selection='entropy', gated=True, confidence_power=0.0, boundary=0.0)"
    )


def test_tensor_keys_match_stored_models():
    keys = map(_get_stored_key, PrototypeNetwork(SMALL, 3, 2).state_dict())
    assert {part for key in keys for part in key.split(".") if not part.isdigit()} == {
        *("network", "stem", "encoder", "decoder", "head", "step", "blocks", "first", "second"),
        *("shortcut", "kernel", "norm", "bank", "prototypes", "seen"),
        *("weight", "bias", "running_mean", "running_var", "num_batches_tracked"),
    }
