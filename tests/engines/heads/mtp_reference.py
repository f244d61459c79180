"""Random Qwen3.5 checkpoints with an MTP layer, and that layer built from transformers' parts."""

import json

import torch
from safetensors.torch import load_file, save_file
from torch import nn

from tests.engines.families import write_family

ATTENTION_LAYER = 1  # of the target, in `families.DELTA_NET`


class Mtp(nn.Module):
    def __init__(self, target):
        super().__init__()
        config, body, width = target.config, target.model, target.config.hidden_size
        self.fc = nn.Linear(2 * width, width, bias=False)
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, self.norm = (
            type(body.norm)(width, config.rms_norm_eps) for _ in range(3)
        )
        self.layers = nn.ModuleList([type(body.layers[0])(config, ATTENTION_LAYER)])
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.2)

    @torch.no_grad()
    def forward(self, target, tokens, path):
        """Return the logits after the tokens and then a path of guesses. Nothing is cached."""
        body = target.model
        hidden = body(torch.tensor([tokens[:-1]]), use_cache=False).last_hidden_state
        for count in range(len(path) + 1):
            embedded = body.embed_tokens(torch.tensor([[*tokens[1:], *path[:count]]]))
            both = self.pre_fc_norm_embedding(embedded), self.pre_fc_norm_hidden(hidden)
            inputs, length = self.fc(torch.cat(both, -1)), hidden.shape[1]
            output = self.layers[0](
                inputs,
                position_embeddings=body.rotary_emb(inputs, torch.arange(length).expand(3, 1, -1)),
                attention_mask=torch.full((1, 1, length, length), -torch.inf).triu(1),
            )
            hidden = torch.cat((hidden, self.norm(output)[:, -1:]), 1)
        return target.lm_head(hidden[0, -1]).numpy()


def write_with_mtp(folder, family="qwen3_5_text", *, splits_experts=False):
    """Returns the reference, as a function of the tokens and a path."""
    target = write_family(folder, family)
    mtp = Mtp(target).eval()
    tensors = mtp.state_dict(prefix="mtp.")
    if splits_experts:
        name = "mtp.layers.0.mlp.experts"
        gates, ups = tensors.pop(f"{name}.gate_up_proj").chunk(2, 1)
        matrices = {"gate": gates, "up": ups, "down": tensors.pop(f"{name}.down_proj")}
        for kind, experts in matrices.items():
            for number, matrix in enumerate(experts):
                tensors[f"{name}.{number}.{kind}_proj.weight"] = matrix.clone()
    change_tensors(folder, tensors)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"mtp_num_hidden_layers": 1}))
    return lambda tokens, path: mtp(target, tokens, path)


def change_tensors(folder, changes):
    """None takes a tensor out."""
    tensors = load_file(folder / "model.safetensors") | changes
    save_file({name: one for name, one in tensors.items() if one is not None}, folder / "changed")
    (folder / "changed").replace(folder / "model.safetensors")
