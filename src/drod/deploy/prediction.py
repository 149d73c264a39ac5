"""Predicts the class of each image file."""

from collections.abc import Sequence
from pathlib import Path

import torch

from drod._utils.display import Display
from drod.data import find_images
from drod.data.decode import decode_all
from drod.deploy.classifier import classifier, input_batches
from drod.deploy.return_types import Prediction
from drod.runs.model_file import read_model


def predict_files(run: Path, paths: Sequence[Path], tier: int, display: Display) -> list[Prediction]:
    """One prediction for each image under `paths`. Only one batch of images is in memory at a time."""
    trained = read_model(run)
    model, files = classifier(trained, tier), find_images(paths)
    predictions: list[Prediction] = []
    for batch in decode_all(files, len(files), trained.image_size, trained.resize, display):
        for inputs in input_batches(batch.images):
            probabilities, labels = torch.from_numpy(model.logits(inputs)).softmax(dim=1).max(dim=1)
            for probability, label in zip(probabilities.tolist(), labels.tolist(), strict=True):
                predictions.append(Prediction(files[len(predictions)], trained.classes[label], probability))
    return predictions
