"""Checks a learner's settings against the files of its model, and of its teacher."""

from treadle.domains.language.model_names import model_files, model_name
from treadle.errors import UserError
from treadle.lm.model.adapters import refuse_unknown_layers
from treadle.lm.model.loading import ModelFiles
from treadle.lm.settings import LearnerSettings, LoraSettings

DEFAULT_LR = 1e-5
DEFAULT_ADAPTER_LR = 1e-4


def settings_for_model(settings: LearnerSettings, files: ModelFiles) -> LearnerSettings:
    """Refuse settings that do not fit the model, and fill in the default learning rate."""
    if settings.train_vision and not files.processor:
        raise UserError(
            "train_vision applies to models that see, "
            f"and {files.adapter or files.base} is used for text only."
        )
    if files.adapter and (settings.lora_rank or settings.lora != LoraSettings()):
        raise UserError(
            "The model is an adapter, which is trained further as it is. "
            "Remove lora_rank and [lora]."
        )
    if settings.lora_rank and settings.lora.target_modules:
        refuse_unknown_layers(files.skeleton(), settings.lora.target_modules)

    if settings.lr is not None:
        return settings
    if settings.lora_rank or files.adapter:
        return settings.model_copy(update={"lr": DEFAULT_ADAPTER_LR})
    return settings.model_copy(update={"lr": DEFAULT_LR})


def teacher_files(name: str, student: ModelFiles, context: int) -> ModelFiles:
    """Return a teacher's files, if it can score all that the student can sample in that context."""
    teacher = model_files(model_name(name, "teacher"))
    if student.processor or teacher.processor:
        raise UserError("teacher: distillation works only between models that read text alone.")
    if teacher.tokenizer.get_vocab() != student.tokenizer.get_vocab():
        raise UserError(
            f"teacher: {name} has another vocabulary than the model. Choose one of the same family."
        )
    sampled_ids = student.config.get_text_config().vocab_size
    scored_ids = teacher.config.get_text_config().vocab_size
    if sampled_ids > scored_ids:
        raise UserError(
            f"teacher: {name} scores {scored_ids} token ids, "
            f"and the model can sample {sampled_ids}."
        )
    if teacher.context and teacher.context < context:
        raise UserError(
            f"teacher: {name} reads at most {teacher.context} tokens. Set --max-context to that."
        )
    return teacher
