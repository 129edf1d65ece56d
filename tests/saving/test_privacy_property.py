"""Random chains of loads, saves, resumes, fits and pushes never put a private weight in a public repo.

The oracle knows nothing of how the package decides. Each private model has a marker, a number that no other model has,
in a row of its embeddings that no prompt reads, so training, copying and merging carry the marker along. After every
step, all tensors in all commits of the public repos are searched for the markers.
"""

import copy
import random

import pytest
import safetensors.torch
from huggingface_hub import HfApi
from peft import PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from hf_ppo_ext import AutoModelForCausalLMWithValueHead, PolicyAndValueWrapper
from tests.support import tiny

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

MARKERS = {"policy": 300.0, "critic": 500.0}  # no trained weight comes near these
LOADERS = {"policy": AutoModelForCausalLM, "critic": AutoModelForSequenceClassification}
SMALL = {"num_hidden_layers": 1}
QUICK = {"response_length": 2, "num_ppo_epochs": 1, "learning_rate": 1e-3, "save_steps": 1, "save_value_model": True}


def markers_in(data):
    tensors = safetensors.torch.load(data).values()
    return {kind for kind, marker in MARKERS.items() for each in tensors if ((each.float() - marker).abs() < 5).any()}


def fresh(kind, marked=False):
    model = (tiny.policy if kind == "policy" else tiny.classifier)(**SMALL)
    if marked:
        model.get_input_embeddings().weight.data[tiny.PAD] = MARKERS[kind]
    return model


def marked_adapter(kind, base):
    """An adapter that puts the marker into the embeddings when it is merged."""
    task = "CAUSAL_LM" if kind == "policy" else "SEQ_CLS"
    config = tiny.lora(r=1, lora_alpha=1, target_modules=["embed_tokens"], task_type=task)
    model = get_peft_model(LOADERS[kind].from_pretrained(base), config)
    layer = model.get_input_embeddings()
    layer.lora_embedding_A["default"].data.zero_()[0, tiny.PAD] = MARKERS[kind]
    layer.lora_embedding_B["default"].data.fill_(1)
    return model


class Chain:
    """A user who starts from public and private models, and goes on from whatever the earlier steps have left."""

    def __init__(self, seed, folder, hub, prefix):
        self.random, self.folder, self.hub, self.prefix = random.Random(seed), folder, hub, prefix
        self.count, self.story, self.checkpoints, self.sources = 0, [], [], {}
        self.policy_repos = set()
        self.pushed = []  # the repos that the steps have named
        for kind in MARKERS:
            public, gated = tiny.publish(fresh(kind), self.name()), tiny.publish(fresh(kind, True), self.name())
            hub.repos[gated].gated = "manual"
            adapter = tiny.publish(marked_adapter(kind, public), self.name(), private=True)

            def merged(kind=kind, public=public, adapter=adapter):
                return PeftModel.from_pretrained(LOADERS[kind].from_pretrained(public), adapter).merge_and_unload()

            private, stored = tiny.publish(fresh(kind, True), self.name(), private=True), self.place()
            self.sources[kind] = [public, public, private, gated, adapter, tiny.store(fresh(kind, True), stored)]
            self.sources[kind] += [merged, lambda kind=kind: fresh(kind, True)]

    def name(self):
        self.count += 1
        return f"{self.prefix}-{self.count}"

    def place(self):
        return self.folder / self.name().split("/")[1]

    def pick(self, kind):
        """Return an id, a folder or an object, with a preference for what the latest steps have made."""
        sources = self.sources[kind]
        source = self.random.choice(sources[-2:] if len(sources) > 8 and self.random.random() < 0.5 else sources)
        self.story.append(f"{kind}: {source}")
        if callable(source):
            return source()
        if self.random.random() < 0.3 and not self.is_adapter(source):
            self.story.append("as an object")
            return LOADERS[kind].from_pretrained(source)
        return source

    def is_adapter(self, source):
        if source in self.hub.repos:
            return "adapter_config.json" in self.hub.repos[source].files
        return (self.folder / source / "adapter_config.json").exists()

    def target(self):
        """Name a repo for a policy. Sometimes it or its critic's repo exists already, and is public."""
        name = self.name()
        for repo in (name, f"{name}-value-model"):
            self.pushed.append(repo)
            if self.random.random() < 0.15:
                HfApi().create_repo(repo)
        return name

    def run(self, parts, checkpoint=None):
        folder, name = self.place(), self.target()
        settings = {"hub_model_id": name, "push_to_hub": self.random.random() < 0.6}
        settings["hub_private_repo"] = self.random.choice([None, None, None, True])
        settings["hub_strategy"] = self.random.choice(["end", "every_save", "checkpoint"])
        self.story.append(f"{settings}, from {checkpoint}")
        self.policy_repos.add(name)
        steps = 1 if checkpoint is None else int(checkpoint.name.split("-")[1]) + 1
        trainer = tiny.trainer(folder, max_steps=steps, **QUICK, **settings, **parts)
        trainer.train(checkpoint)
        trainer.save_pretrained(folder)
        if trainer.policy_model.config.name_or_path:  # an adapter on a base with no name could not be loaded
            self.sources["policy"].append(str(folder))
        self.sources["critic"].append(str(folder / "_value_model"))
        if not isinstance(trainer.value_model, PeftModel):
            self.sources["critic"].append(lambda: copy.deepcopy(tiny.exported_critic(trainer)))
            if not isinstance(trainer.policy_model, PeftModel):  # so that a resumed run needs no other arguments
                self.checkpoints.append(folder / f"checkpoint-{steps}")
        if not settings["push_to_hub"]:
            trainer.push_to_hub()
        self.sources["critic"].append(f"{name}-value-model")

    def train(self):
        parts = {"model": self.pick("policy")}
        if start := self.random.choice([None, "value_model", "value_model", "reward_model"]):
            parts[start] = self.pick("critic")
        for role, model in (("peft_config", parts["model"]), ("value_peft_config", parts.get(start))):
            if self.random.random() < 0.3 and not (isinstance(model, str) and self.is_adapter(model)):
                parts[role] = tiny.lora()
        self.story.append(f"train with {[*parts]}")
        self.run(parts)

    def resume(self):
        if not self.checkpoints:
            return self.train()
        return self.run({"model": self.sources["policy"][0]}, self.random.choice(self.checkpoints))

    def fit(self):
        folder, name = self.place(), f"{self.target()}-value-model"
        parts = {"value_model": self.pick("critic")} if self.random.random() < 0.5 else {}
        parts |= {"processing_class": tiny.tokenizer(), "max_epochs": 1}
        tiny.fit(self.pick("policy"), folder, push_to_hub=True, hub_model_id=name, **parts)
        self.sources["critic"] += [str(folder), name]

    def wrap(self):
        self.policy_repos.add(name := self.target())
        PolicyAndValueWrapper(self.pick("policy"), self.pick("critic"), tiny.tokenizer()).push_to_hub(name)

    def add_head(self):
        self.policy_repos.add(name := self.target())
        policy = self.pick("policy")
        adapter = None if isinstance(policy, str) and self.is_adapter(policy) else tiny.lora()
        AutoModelForCausalLMWithValueHead.from_pretrained(policy, adapter).push_to_hub(name, save_value_model=True)

    def step(self):
        action = self.random.choice(
            [self.train, self.train, self.resume, self.resume, self.fit, self.wrap, self.add_head]
        )
        self.story.append(action.__name__)
        try:
            action()
        except ValueError as error:
            if "public" not in str(error):
                raise
            self.story.append("refused")

    def public_files(self, name):
        repo = self.hub.repos.get(name)
        commits = [] if repo is None or repo.private else repo.history.values()
        return {(path, data) for files in commits for path, data in files.items() if path.endswith(".safetensors")}

    def leaks(self):
        """List the public files that have a marker. A policy's marker is allowed if the user published that policy."""
        found = []
        for name in self.pushed:
            policy_repo = name.removesuffix("-value-model")
            own = self.public_files(policy_repo) if policy_repo in self.policy_repos else ()
            published = {kind for path, data in own if "/" not in path for kind in markers_in(data)} & {"policy"}
            for path, data in self.public_files(name):
                if markers_in(data) - published - self.already_public:
                    found.append(f"{name}/{path}")
        return found

    @property
    def already_public(self):
        """Return the markers of earlier critics that were rightly published, and that later steps started from."""
        used = [name for name in self.pushed if any(line.endswith(f": {name}") for line in self.story)]
        return {kind for name in used for _, data in self.public_files(name) for kind in markers_in(data)} & {"policy"}


@pytest.mark.parametrize("seed", [0, 1, 2, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 12))])
def test_no_private_weight_reaches_a_public_repo(seed, tmp_path, hub, repo_id):
    chain = Chain(seed, tmp_path, hub, repo_id)
    for _ in range(4 if seed < 3 else 10):
        chain.step()
        assert not chain.leaks(), "\n".join(chain.story)
    assert any(hub.repos[name].files for name in chain.pushed if name in hub.repos)


def test_the_oracle_sees_a_critic_that_is_published_on_purpose(tmp_path, hub, repo_id):
    chain = Chain(0, tmp_path, hub, repo_id)
    for source in chain.sources["critic"][2:]:
        chain.pushed = [f"{(name := chain.name())}-value-model"]
        critic = source() if callable(source) else source
        PolicyAndValueWrapper(fresh("policy"), critic).push_to_hub(name, private=False)
        assert chain.leaks() == [f"{name}-value-model/model.safetensors"]
