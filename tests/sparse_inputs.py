"""Inputs with the kinds of structure that sparse attention meets: q, k and v in fp32, of one batch."""

import math

import torch


def smooth(heads, tokens, head_dim=64, sharpness=1.0, noise=0.3):
    """Shuffled tokens of a picture: a query attends to the keys that lie near it, and near values are alike."""
    places = torch.rand(1, heads, tokens, 2)

    def waves(frequency):
        phases = places @ torch.randn(heads, 2, head_dim) * frequency + 2 * math.pi * torch.rand(head_dim)
        return phases.cos() * 2**0.5

    features = waves(4) * sharpness**0.5 * (64 / head_dim) ** 0.25
    return [x + torch.randn_like(x) * noise for x in (features, features, waves(8))]


def local_rope(grid, sharpness, base=10_000, content=0.3, heads=1, head_dim=64):
    """Queries and keys that are one vector but for some noise, turned by RoPE on a grid: attention to neighbours."""
    places = torch.cartesian_prod(*(torch.arange(float(side)) for side in grid)).view(-1, len(grid))
    pairs = map(len, torch.arange(head_dim // 2).tensor_split(len(grid)))
    angles = torch.cat([places[:, [axis]] * base ** -(torch.arange(n) / n) for axis, n in enumerate(pairs)], 1)
    q, k, v = torch.randn(3, 1, heads, len(places), head_dim)
    turned = (torch.view_as_complex((1 + content * x).unflatten(3, (-1, 2))) * (1j * angles).exp() for x in (q, k))
    return [*(torch.view_as_real(x).flatten(3) * sharpness**0.5 for x in turned), v]


def own_key(heads, tokens, head_dim=64):
    """Each query gives most of its attention to its own key, which no mean and no sketch shows."""
    q, _, v = torch.randn(3, 1, heads, tokens, head_dim)
    q *= (11 * head_dim**0.5) ** 0.5 / q.norm(dim=3, keepdim=True)
    return q, q + torch.randn_like(q) / 10, v


def loud_rope(side, energy, head_dim=128):
    """As in H3's last block: two pairs of channels that turn with the row and the column hold this share of the energy
    of smooth queries and keys, and the values' sizes are log-normal.
    """
    places = torch.cartesian_prod(*[torch.arange(float(side))] * 2)
    phases = places / side @ torch.randn(2, 2, head_dim) * 6 + 2 * math.pi * torch.rand(2, 1, head_dim)
    q, k = phases.cos() * (2 * (1 - energy)) ** 0.5
    angles = places / 10
    q[:, :4] = k[:, :4] = torch.cat([angles.cos(), angles.sin()], 1) * (energy * head_dim / 2) ** 0.5
    v = torch.randn_like(q) * torch.randn(len(q), 1).exp()
    return [x[None, None] for x in (2 * q, 2 * k, v)]
