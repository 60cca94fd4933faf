"""`--update`: drop the training state from a checkpoint."""

import io
import shutil
import zipfile

from ..errors import wrap_model_errors
from ..files import atomic_write
from . import pickles
from .checkpoint import Checkpoint, get_dict_entries
from .download import resolve_weights_path

TRAINING_STATE_KEYS = ("optimizer", "best_fitness", "ema", "updates", "scaler")


def strip_optimizer(weights: str) -> str:
    """Replace the model with its EMA weights and remove the optimizer, atomically. Return a line for the log."""
    path = resolve_weights_path(weights)
    with wrap_model_errors(path):
        checkpoint = Checkpoint(path.read_bytes())
        root = get_dict_entries(checkpoint.root)
        if all(root.get(key) is None for key in TRAINING_STATE_KEYS):
            return f"{path} has no optimizer to strip"
        root["model"] = root.get("ema") or root["model"]
        root.update({key: None for key in TRAINING_STATE_KEYS if key in root}, epoch=-1)
        serialized = serialize_checkpoint(checkpoint)
        with atomic_write(path.resolve()) as file:
            file.write(serialized)
            shutil.copymode(path, file.name)
    return f"Optimizer stripped from {path}, {len(serialized) / 1e6:.1f}MB"


def serialize_checkpoint(checkpoint: Checkpoint) -> bytes:
    """Serialize `checkpoint` in torch's zip format, with only the storages that it still references."""
    pickled, references = pickles.dump_pickle(checkpoint.root, checkpoint.side_effects)
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("archive/data.pkl", pickled)
        archive.writestr("archive/version", "3\n")
        for key, reference in {reference.key[2]: reference for reference in references}.items():
            archive.writestr(f"archive/data/{key}", checkpoint.read_storage(reference))
    return buffer.getvalue()
