"""A real site's data and backbone. Both stay loaded from one message to the next."""

from collections.abc import Collection
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import torch

from fedprompt.client.data.checking import check_dataset, find_leaks, why_unusable
from fedprompt.client.data.dataset import Dataset
from fedprompt.client.data.labels import MULTI_LABEL_ADVICE, SeveralLabelsError
from fedprompt.client.data.loading import open_dataset
from fedprompt.client.data.splitting import split_samples, why_part_is_empty
from fedprompt.client.model import store
from fedprompt.client.model.backbone import Backbone
from fedprompt.client.model.device import Device
from fedprompt.client.model.frozen_cache import FrozenCache
from fedprompt.client.model.image_encoder import ImageEncoder
from fedprompt.client.model.pull import pull
from fedprompt.client.site import Parts
from fedprompt.common.errors import InputError
from fedprompt.common.observer import Observer
from fedprompt.common.settings.data import DataSettings
from fedprompt.common.settings.study import BackboneSettings, ComputeSettings, Study
from fedprompt.common.tasks.base import Task
from fedprompt.common.wire.messages import PARTS


def _list_data(data: DataSettings) -> Dataset:
    """Lists the data at start-up, before a study says whether images have several findings."""
    try:
        dataset = open_dataset(data.path, (), data)
        hints = [note for note in dataset.notes if MULTI_LABEL_ADVICE in note]
        if not hints or not why_unusable(dataset, data):
            return dataset
    except SeveralLabelsError as error:
        hints = [str(error)]
    dataset = open_dataset(data.path, (), data, task="multi-label")
    return replace(dataset, notes=[*hints, *dataset.notes])


class SiteResources:
    def __init__(
        self,
        data: DataSettings,
        state: Path,
        backbones: Collection[str],
        compute: ComputeSettings,
        observer: Observer,
    ) -> None:
        """Proves the device, installs `backbones`, and checks the data."""
        self._data, self._backbones, self._observer = data, backbones, observer
        self._device = Device.choose_and_test(compute, observer)
        if compute.threads:
            torch.set_num_threads(compute.threads)
        observer.note(f"Device: {self._device}, {torch.get_num_threads()} threads.")
        # Listing is quick, and finds a wrong path before a download. Decoding comes last.
        listed = _list_data(data)
        for name in backbones:
            Backbone.from_folder(pull(name), BackboneSettings(model=name)).verify()
            observer.note(f"The backbone {name} is installed.")
        dataset = check_dataset(listed, data)
        self._said = set(dataset.notes)
        for note in dataset.notes:
            observer.note(note)
        observer.note(f"Data: {len(dataset.samples)} images in {len(dataset.classes)} classes.")
        # Keys and values are derived from patients' images, so they stay in the state folder.
        self._cache = FrozenCache(store.frozen_folder(state), int(compute.cache_gb * 1e9))
        self._loaded: ImageEncoder | None = None
        self._parts = lru_cache(maxsize=1)(self._read_parts)
        self._encoder = lru_cache(maxsize=1)(self._load_encoder)

    def parts_for(self, study: Study) -> Parts:
        settings = study.data.at_site(self._data)
        parts = self._parts(study.name, study.prediction_task, settings, study.seed)
        # A given model is scored on all images, whatever their parts.
        if not study.given_model and not all(parts.values()):
            raise InputError(
                why_part_is_empty([sample for part in parts.values() for sample in part])
            )
        return parts

    def forget_data(self) -> None:
        self._parts.cache_clear()

    def encoder_for(self, study: Study) -> ImageEncoder:
        device = self._device
        if study.given_model and device.is_auto_precision:  # As `evaluate` and `predict` run it.
            device = replace(device, mixed_precision=False)
        return self._encoder(study.backbone.model, study.backbone.image_size, device)

    def _read_parts(self, study: str, task: Task, settings: DataSettings, seed: int) -> Parts:
        """Read anew for each study, now that its classes are known."""
        if self._loaded:
            self._loaded.begin_run()
        listed = open_dataset(settings.path, task.classes, settings, task.name)
        dataset = check_dataset(listed, settings)
        samples = split_samples(dataset.samples, settings, seed)
        for note in dataset.notes + find_leaks(samples, dataset.duplicates).notes():
            if note not in self._said:
                self._observer.note(note)
        parts = {part: [sample for sample in samples if sample.part == part] for part in PARTS}
        sizes = ", ".join(f"{len(samples)} {part}" for part, samples in parts.items())
        self._observer.note(f"Images for the study {study}: {sizes}.")
        return parts

    def _load_encoder(self, name: str, image_size: int | None, device: Device) -> ImageEncoder:
        # A study may name any folder, but only the site decides what is read from its disk.
        is_ours = name in self._backbones or store.stored_folder(name).is_dir()
        if name.startswith(store.LOCAL_DIR) and not is_ours:
            raise InputError(f"The study asks for {name}. To allow it, add: --backbone {name}")
        if name == "tiny":  # It is built, not downloaded.
            pull(name)
        backbone = Backbone.load(BackboneSettings(model=name, image_size=image_size), device)
        backbone.verify()
        self._observer.note(f"Loaded {name}, fingerprint {backbone.fingerprint}.")
        self._loaded = ImageEncoder(backbone, self._cache)
        return self._loaded
