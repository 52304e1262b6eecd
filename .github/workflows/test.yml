name: test
on: [push, pull_request]
permissions:
  contents: read
jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install the sandbox, and let it make its namespaces. The image has Chromium
        run: |
          sudo apt-get update -qq
          sudo apt-get install -qq --yes --no-install-recommends bubblewrap
          sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0
      - name: Install llama.cpp and Ollama, which run the GGUF exports
        run: |
          create="$CONDA/bin/conda create --quiet --yes --override-channels --channel conda-forge"
          $create --prefix "$RUNNER_TEMP/llama" 'llama.cpp=9222=cpu*'
          $create --prefix "$RUNNER_TEMP/ollama" 'ollama=0.24.0=cpu*'
          sudo ln -s "$RUNNER_TEMP"/{llama/bin/llama-server,ollama/bin/ollama} /usr/local/bin
      - name: Install torch without CUDA
        run: |
          python -m venv .venv
          .venv/bin/pip install --quiet torch==2.13.0 --index-url https://download.pytorch.org/whl/cpu
      - run: make test
