"""What psboot knows about the libraries that write checkpoints, as one table."""

from msgspec import Struct


class Saver(Struct, frozen=True):
    """How one library lays out a save, and how it shows that the save is whole."""

    name: str
    # A regular expression for the endings of the files of a save that is loaded by its prefix.
    endings: str = ""
    # The ending of the file that is written last, for such a save.
    last_ending: str = ""
    # A glob for the files that show a folder to be this library's save.
    typical_file: str = ""
    # A glob for the file that is written last into the folder.
    last_file: str = ""
    # The file beside the saves that names the newest whole one, and how to spell a number in it.
    tracker: str = ""
    tracked_name: str = "{}"
    # Whether some scripts write the typical file, but never the last file or the tracker.
    is_sign_optional: bool = False
    # Files that exist only while a save is unfinished. {path} is the save, and {stem} is the save
    # without its extension.
    unfinished_marks: tuple[str, ...] = ()
    # Other files that lie beside the saves.
    companions: tuple[str, ...] = ()
    # A regular expression for names whose number may count from the start again after a resume.
    recounted_name: str = ""


SAVERS = (
    Saver(
        "TensorFlow",
        endings=r"\.(index|meta|data-[0-9]+-of-[0-9]+)$",
        last_ending=".index",
        companions=("checkpoint", "graph.pbtxt"),
    ),
    Saver(
        "Megatron",
        typical_file="mp_rank_[0-9]*[0-9]",
        tracker="latest_checkpointed_iteration.txt",
        tracked_name="iter_{:07}",
        is_sign_optional=True,
    ),
    Saver(
        "DeepSpeed",
        typical_file="*mp_rank_*_states.pt",
        tracker="latest",
        is_sign_optional=True,
    ),
    Saver("PyTorch's distributed checkpoint", typical_file="*.distcp", last_file=".metadata"),
    Saver(
        "Hugging Face's Trainer",
        typical_file="training_args.bin",
        last_file="trainer_state.json",
        is_sign_optional=True,
        unfinished_marks=("{path}/checkpoint-is-incomplete.txt",),
    ),
    Saver("NeMo", unfinished_marks=("{path}-unfinished", "{stem}-unfinished")),
    Saver("Accelerate", last_file="random_states_*.pkl", recounted_name=r"checkpoint_[0-9]+"),
    Saver("Keras", recounted_name=r"(?!.*step).*\.(keras|h5|hdf5)"),
)
