"""PyTorch's LSTM weights in the layout of `PlainLSTM`."""

import numpy as np


def lstm_params(tensors, suffix="l0"):
    """PyTorch's gates run input, forget, candidate, output, with two biases and no offset."""

    def gates(name):
        parts = np.split(tensors[f"{name}_{suffix}"].detach().numpy().T, 4, axis=-1)
        return np.concatenate([parts[0], parts[2], parts[1], parts[3]], axis=-1)

    bias = gates("bias_ih") + gates("bias_hh")
    bias -= np.repeat(np.float32([0, 0, 1, 0]), len(bias) // 4)
    return {"input": {"kernel": gates("weight_ih"), "bias": bias}, "recurrent": gates("weight_hh")}
