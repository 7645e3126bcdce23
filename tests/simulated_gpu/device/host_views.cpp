#include "simulated_gpu/device/host_views.h"

#include <ATen/SparseTensorImpl.h>

#include "simulated_gpu/device/memory.h"

namespace simulated {
namespace {

using at::Tensor;
using c10::DispatchKey;

Tensor dense_like(const Tensor& x, c10::Storage storage) {
  c10::DispatchKeySet keys(storage.device().is_cpu() ? DispatchKey::CPU : DispatchKey::CUDA);
  if (x._is_zerotensor()) keys = keys.add(DispatchKey::ZeroTensor);
  Tensor made = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, x.dtype());
  made.unsafeGetTensorImpl()->set_sizes_and_strides(x.sizes(), x.strides(), x.storage_offset());
  made._set_conj(x.is_conj());
  made._set_neg(x.is_neg());
  return made;
}

at::SparseTensorImpl& sparse_impl(const Tensor& x) {
  return *static_cast<at::SparseTensorImpl*>(x.unsafeGetTensorImpl());
}

/// Gives `to` the shape of `from`, and its indices and values after `convert`.
template <typename Convert>
Tensor fill_sparse(Tensor to, const Tensor& from, Convert convert) {
  at::SparseTensorImpl& target = sparse_impl(to);
  const at::SparseTensorImpl& source = sparse_impl(from);
  const bool allowed = target.allow_tensor_metadata_change();
  target.set_allow_tensor_metadata_change(true);
  target.raw_resize_(source.sparse_dim(), source.dense_dim(), from.sizes());
  target.set_indices_and_values_unsafe(convert(source.indices()), convert(source.values()));
  target.set_coalesced(source.coalesced());
  target.set_allow_tensor_metadata_change(allowed);
  return to;
}

Tensor new_sparse(DispatchKey key, const Tensor& like) {
  return at::detail::make_tensor<at::SparseTensorImpl>(c10::DispatchKeySet(key), like.dtype());
}

}  // namespace

Tensor host_view(const Tensor& x) { return dense_like(x, host_storage(x.storage())); }

std::vector<Tensor> dense_parts(const Tensor& x) {
  if (!x.is_sparse()) return {x};
  return {sparse_impl(x).indices(), sparse_impl(x).values()};
}

Tensor HostViews::to_host(const Tensor& x) {
  for (const auto& [known, view] : tensors_) {
    if (known.is_same(x)) return view;
  }
  if (!x.is_sparse()) storages_.push_back(x.storage());
  Tensor view = x.is_sparse() ? fill_sparse(new_sparse(DispatchKey::SparseCPU, x), x,
                                            [&](const Tensor& part) { return to_host(part); })
                              : host_view(x);
  tensors_.emplace_back(x, view);
  return view;
}

c10::Storage HostViews::device_storage(const c10::Storage& host) {
  for (const c10::Storage& known : storages_) {
    if (!host_storage(known).is_alias_of(host)) continue;
    if (host_address(known.data()) != host.data() || known.nbytes() != host.nbytes()) {  // resized
      known.set_data_ptr_noswap(adopt(host, device_));
      known.set_nbytes(host.nbytes());
    }
    return known;
  }
  return storages_.emplace_back(c10::Storage::use_byte_size_t(), host.nbytes(),
                                adopt(host, device_), device_allocator(), /*resizable=*/true);
}

Tensor HostViews::to_device(const Tensor& result) {
  for (const auto& [known, view] : tensors_) {
    if (!view.is_same(result)) continue;
    update(known);
    return known;
  }
  if (!result.is_sparse()) return dense_like(result, device_storage(result.storage()));
  return fill_sparse(new_sparse(DispatchKey::SparseCUDA, result), result,
                     [&](const Tensor& part) { return to_device(part); });
}

void HostViews::update(const Tensor& x) {
  const Tensor view = to_host(x);
  if (x.is_sparse()) {
    fill_sparse(x, view, [&](const Tensor& part) { return to_device(part); });
    return;
  }
  c10::Storage storage = device_storage(view.storage());
  c10::TensorImpl& impl = *x.unsafeGetTensorImpl();
  if (!storage.is_alias_of(x.storage())) impl.set_storage_keep_dtype(std::move(storage));
  if (x.sizes() != view.sizes() || x.strides() != view.strides() ||
      x.storage_offset() != view.storage_offset()) {
    impl.set_sizes_and_strides(view.sizes(), view.strides(), view.storage_offset());
  }
}

}  // namespace simulated
