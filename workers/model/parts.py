# OLD
from workers.model.vision.parts import modules_of, text_modules, train_in_full
from workers.model.vision.parts import modules_to_save as saved_whole
from workers.model.vision.parts import unquantized_modules as unquantized

__all__ = ["modules_of", "saved_whole", "text_modules", "train_in_full", "unquantized"]
