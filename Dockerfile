# A backend for a rented GPU: see docs/remote.md. It needs no CUDA compiler, and torch's wheel brings CUDA itself.
FROM python:3.12-slim

# The default build needs driver 580 and compute capability 7.5. Otherwise, pass --build-arg TORCH_BUILD=cu126.
ARG TORCH_BUILD=
COPY shared/splatward_core/torch_install.py /source/
RUN version="$(cd /source && python -B -c 'from torch_install import TORCH_VERSION; print(TORCH_VERSION)')" \
    && pip install --no-cache-dir uv \
    && uv pip install --system --no-cache ${TORCH_BUILD:+--torch-backend=$TORCH_BUILD} "torch==$version"

COPY pyproject.toml README.md LICENSE /source/
COPY backend /source/backend
COPY shared /source/shared
RUN pip install --no-cache-dir /source \
    && cd /source \
    && python -B -c "import torch_install as t; print(*t.list_kernel_requirements('${TORCH_BUILD:-cu130}'), sep='\n')" \
        > kernels.txt \
    && (pip install --no-cache-dir -r kernels.txt || echo "Without numba-cuda, the GPU renders with plain torch.") \
    && useradd --create-home splatward \
    && install -d -o splatward -m 700 /data

USER splatward
# Keys, jobs and models outlive the container.
ENV SPLATWARD_HOME=/data/home HF_HOME=/data/models NUMBA_CACHE_DIR=/data/kernels
VOLUME /data
EXPOSE 7754
ENTRYPOINT ["splatward", "serve", "--host", "0.0.0.0", "--port", "7754"]
