# shellcheck shell=bash
# NCCL's settings for jobs under Slurm. run.sh sources this file; edit it to suit your cluster.
# A variable that is set when you submit keeps its value, even an empty one.

# NCCL uses every InfiniBand or RoCE adapter that it finds. If some belong to the storage network,
# list the others (see `ibstat -l`). A name that matches none turns InfiniBand off.
# export NCCL_IB_HCA=${NCCL_IB_HCA-mlx5_0,mlx5_1}

# Collectives get high-priority streams, so that they start ahead of the computation they overlap.
export TORCH_NCCL_HIGH_PRIORITY=${TORCH_NCCL_HIGH_PRIORITY-1}

# Say why when a collective fails. INFO also shows the adapters and routes that NCCL chose.
export NCCL_DEBUG=${NCCL_DEBUG-WARN}

# If the nodes have several networks, name the one on which they should find each other:
# export NCCL_SOCKET_IFNAME=${NCCL_SOCKET_IFNAME-ib0}
# export GLOO_SOCKET_IFNAME=${GLOO_SOCKET_IFNAME-ib0}

# Leave NCCL_PROTO unset: decoding sends small messages, which need the protocols of low latency.
# Leave NCCL_ALGO unset: after a failed collective, the run falls back to Ring only if it is.
