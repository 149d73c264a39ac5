"""From a source of labelled images to each client's share of each task. NumPy only."""

from drod.data.auto_settings import suggest_settings
from drod.data.dataset import Dataset, Split
from drod.data.file_tree import find_images
from drod.data.load import Labelled, class_count, load_dataset, load_labelled
from drod.data.scenario import Scenario, make_scenario
from drod.data.summary import announce
