# shellcheck shell=bash
# Makes and enters the conda-forge environments in environments/. Sourced; needs $root.

# Prints the installer to use: $SHARDWISE_INSTALLER, else the first conda found, else rattler.
choose_installer() {
  local candidate
  if [[ -n ${SHARDWISE_INSTALLER:-} ]]; then
    echo "$SHARDWISE_INSTALLER"
    return
  fi
  for candidate in micromamba mamba conda; do
    if command -v "$candidate" >/dev/null; then
      echo "$candidate"
      return
    fi
  done
  echo rattler
}

install_environment() {
  local file=$1 prefix=$2 installer packages
  installer=$(choose_installer)
  echo "Installing ${file#"$root"/} with $installer. This is done once." >&2
  case $installer in
    micromamba | mamba | conda)
      # Packages are passed by name: `conda env create` would add the user's own channels.
      mapfile -t packages < <(sed -n '/^dependencies:/,$s/^  - //p' "$file")
      "$installer" create --yes --prefix "$prefix" \
        --override-channels --channel conda-forge "${packages[@]}"
      ;;
    rattler)
      python3 -m venv "$root/.env/installer"
      "$root/.env/installer/bin/pip" install --quiet 'py-rattler>=0.15,<0.31' pyyaml
      "$root/.env/installer/bin/python" "$root/scripts/rattler_environment.py" "$file" "$prefix"
      ;;
    *)
      echo "SHARDWISE_INSTALLER is '$installer'; use micromamba, mamba, conda or rattler." >&2
      return 2
      ;;
  esac >&2
}

# ensure_environment NAME: installs environments/NAME.yml into .env/NAME if it is new or changed,
# and then the PyPI packages in environments/NAME.txt, if there is one.
ensure_environment() {
  local file=$root/environments/$1.yml extras=$root/environments/$1.txt prefix=$root/.env/$1 wanted
  # An environment holds its own path, so a moved checkout needs a new one too.
  wanted=$prefix$'\n'$(<"$file")
  mkdir -p "$root/.env"
  # Lets the CUDA packages install where there is no driver.
  [[ $1 != *cuda ]] || command -v nvidia-smi >/dev/null || export CONDA_OVERRIDE_CUDA=13.0
  {
    flock 9
    if [[ ! -f $prefix/installed || $(<"$prefix/installed") != "$wanted" ]]; then
      rm -rf "$prefix" "${root:?}/build/$1"
      install_environment "$file" "$prefix"
      echo "$wanted" >"$prefix/installed"
    fi
    if [[ -f $extras ]] && ! cmp --silent "$extras" "$prefix/installed.txt"; then
      "$prefix/bin/python" -m pip install --quiet --no-deps --root-user-action=ignore -r "$extras" >&2
      cp "$extras" "$prefix/installed.txt"
    fi
  } 9>"$root/.env/lock"
}

# enter_environment NAME: sets the variables that make that environment's compiler, libraries and
# tools the ones in use.
enter_environment() {
  local prefix=$root/.env/$1
  ensure_environment "$1"

  export PATH=$root/build/$1/bin:$prefix/bin:$PATH
  export CONDA_PREFIX=$prefix
  export CMAKE_PREFIX_PATH=$prefix${CMAKE_PREFIX_PATH:+:$CMAKE_PREFIX_PATH}
  if [[ $1 == cuda ]]; then
    export CC=$prefix/bin/gcc CXX=$prefix/bin/g++ CUDACXX=$prefix/bin/nvcc CUDA_HOME=$prefix
    export LDFLAGS="-L$prefix/lib -Wl,-rpath,$prefix/lib -Wl,-rpath-link,$prefix/lib"
    # LibTorch's CMake files find the architecture of a GPU that is there, and otherwise need one.
    command -v nvidia-smi >/dev/null || export TORCH_CUDA_ARCH_LIST=${TORCH_CUDA_ARCH_LIST:-9.0}
  else
    export CC=$prefix/bin/clang CXX=$prefix/bin/clang++ LDFLAGS=-fuse-ld=lld
  fi
  export CMAKE_GENERATOR=Ninja CMAKE_CXX_COMPILER_LAUNCHER=ccache
  export CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime
  # Otherwise each cache miss first runs the preprocessor over all of LibTorch's headers.
  export CCACHE_DEPEND=1
  unset TORCH_INSTALL_PREFIX
}
