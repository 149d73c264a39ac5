from .auto_settings import suggest_settings as suggest_settings
from .dataset import Dataset as Dataset, Split as Split
from .file_tree import find_images as find_images
from .load import (
    Labelled as Labelled,
    class_count as class_count,
    load_dataset as load_dataset,
    load_labelled as load_labelled,
)
from .scenario import Scenario as Scenario, make_scenario as make_scenario
from .summary import announce as announce
