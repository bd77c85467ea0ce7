# The tests of tests/k8s/, which start a Kubernetes control plane of their own on loopback.
#   K8S_BIN=folder   has etcd, kube-apiserver, kube-controller-manager and helm. By default
#                    micromamba installs them from conda-forge.
K8S_BIN ?= $(BUILD)/k8s/bin

$(BUILD)/k8s/bin/kube-apiserver:
	@command -v micromamba >/dev/null || { echo 'Install micromamba, or set K8S_BIN to a folder' \
	    'with etcd, kube-apiserver, kube-controller-manager and helm.' >&2; exit 1; }
	@echo '  MICROMAMBA $(BUILD)/k8s'
	$(Q)micromamba create --quiet --yes --prefix $(abspath $(BUILD)/k8s) --override-channels \
	    --channel conda-forge 'kubernetes-server>=1.33' etcd kubernetes-helm

.PHONY: test-k8s
test-k8s:
	$(call install_deps,test)
	@$(MAKE) $(PARALLEL) python-packages all $(BUILD)/tests/system/paced_loop \
	    $(K8S_BIN)/kube-apiserver
	@RUMOR_BUILD=$(BUILD) RUMOR_K8S_BIN='$(abspath $(K8S_BIN))' $(VENV)/bin/python -m pytest -q \
	    tests/k8s $(PYTEST_FLAGS)
