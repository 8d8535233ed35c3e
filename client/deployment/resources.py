"""A real site's data and backbone. Both stay loaded from one message to the next."""

from collections.abc import Collection
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import torch

from fedprompt.client.deployment.site_data import SiteData, list_own_data
from fedprompt.client.model import store
from fedprompt.client.model.backbone import Backbone
from fedprompt.client.model.device import Device
from fedprompt.client.model.frozen_cache import FrozenCache
from fedprompt.client.model.image_encoder import ImageEncoder
from fedprompt.client.model.pull import pull
from fedprompt.client.site import Inventory, Parts
from fedprompt.common.errors import InputError
from fedprompt.common.observer import Observer
from fedprompt.common.queries.base import Query
from fedprompt.common.settings.data import DataSettings
from fedprompt.common.settings.study import BackboneSettings, ComputeSettings, Study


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
        self._data_settings, self._backbones, self._observer = data, backbones, observer
        self._device = Device.choose_and_test(compute, observer)
        if compute.threads:
            torch.set_num_threads(compute.threads)
        observer.note(f"Device: {self._device}, {torch.get_num_threads()} threads.")
        # Listing is quick, and finds a wrong path before a download. Decoding comes last.
        listed = list_own_data(data)
        for name in backbones:
            Backbone.from_folder(pull(name), BackboneSettings(model=name)).verify()
            observer.note(f"The backbone {name} is installed.")
        self.data = SiteData(data, state, observer)
        self.data.start(listed)
        # Keys and values are derived from patients' images, so they stay in the state folder.
        self._cache = FrozenCache(store.frozen_folder(state), int(compute.cache_gb * 1e9))
        self._loaded: ImageEncoder | None = None
        self._study_id = ""
        self._encoder = lru_cache(maxsize=1)(self._load_encoder)

    def parts_for(self, query: Query) -> Parts:
        if self._loaded and query.study_id != self._study_id:
            self._loaded.begin_run()
        self._study_id = query.study_id
        return self.data.parts_for(query.study_id, query.study)

    def inventory_for(self, study: Study) -> Inventory:
        own, device = self._data_settings, self._device.kind
        return Inventory(
            *self.data.inventory(study.task),
            study.data.at_site(own).aliases,
            own.test_share,
            device,
        )

    def encoder_for(self, study: Study) -> ImageEncoder:
        device = self._device
        if study.given_model and device.is_auto_precision:  # As `evaluate` and `predict` run it.
            device = replace(device, mixed_precision=False)
        chosen = study.backbone
        return self._encoder(chosen.model, chosen.image_size, chosen.corrections, device)

    def _load_encoder(
        self, name: str, image_size: int | None, corrections: bool, device: Device
    ) -> ImageEncoder:
        # A study may name any folder, but only the site decides what is read from its disk.
        is_ours = name in self._backbones or store.stored_folder(name).is_dir()
        if name.startswith(store.LOCAL_DIR) and not is_ours:
            raise InputError(f"The study asks for {name}. To allow it, add: --backbone {name}")
        if name == "tiny":  # It is built, not downloaded.
            pull(name)
        settings = BackboneSettings(model=name, image_size=image_size, corrections=corrections)
        backbone = Backbone.load(settings, device)
        backbone.verify()
        self._observer.note(f"Loaded {name}, fingerprint {backbone.fingerprint}.")
        for note in backbone.notes():
            self._observer.note(note)
        self._loaded = ImageEncoder(backbone, self._cache)
        return self._loaded
