"""The names of torch's and NumPy's operations that a stored program may call.

A name is here if the library checks the call's arguments before it touches memory, and if the call
can neither reach a file nor run code. `checked` has the few that need checks of ours. A name also
allows its in-place form, and one in `TORCH` both the function and the method, where those exist.
Names are only ever added.
"""

TORCH = """
abs absolute acos acosh adaptive_avg_pool1d adaptive_max_pool1d add addbmm addcdiv addcmul addmm
addmv addr adjoint affine_grid_generator alias_copy all alpha_dropout amax amin aminmax angle any
arange arccos arccosh arcsin arcsinh arctan arctan2 arctanh argmax argmin argsort argwhere as_tensor
asarray asin asinh atan atan2 atanh atleast_1d atleast_2d atleast_3d avg_pool1d baddbmm
bartlett_window batch_norm bernoulli bfloat16 bilinear binary_cross_entropy_with_logits bincount
binomial bitwise_and bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift bitwise_xor
blackman_window block_diag bmm bool broadcast_tensors broadcast_to bucketize byte cartesian_prod cat
cauchy_ cdist cdouble ceil celu cfloat chain_matmul chalf channel_shuffle char cholesky
cholesky_inverse cholesky_solve chunk clamp clamp_max clamp_min clip clone column_stack combinations
complex concat concatenate conj conj_physical constant_pad_nd contiguous conv1d conv2d conv3d
conv_transpose1d conv_transpose2d conv_transpose3d convolution copy_ copysign corrcoef cos cosh
cosine_embedding_loss cosine_similarity count_nonzero cov cpu cross ctc_loss cuda cummax cummin
cumprod cumsum cumulative_trapezoid deg2rad det detach detach_copy diag diag_embed diagflat diagonal
diagonal_copy diagonal_scatter diff digamma dist div divide dot double dropout dsplit dstack einsum
embedding embedding_bag embedding_renorm_ empty empty_like eq erf erfc erfinv exp exp2 expand
expand_as expand_copy expm1 exponential_ eye fake_quantize_per_channel_affine
fake_quantize_per_tensor_affine feature_alpha_dropout feature_dropout fill fill_ fill_diagonal_ fix
flatten flip fliplr flipud float float_power floor floor_divide fmax fmin fmod frac frexp
frobenius_norm full full_like gather gcd ge geometric_ geqrf ger gradient greater greater_equal
grid_sampler group_norm gru gru_cell gt half hamming_window hann_window hardshrink heaviside
hinge_embedding_loss histc histogram histogramdd hsplit hstack hypot i0 igamma igammac imag
index_add index_copy index_fill index_put index_reduce index_select inner instance_norm int inverse
isclose isfinite isin isinf isnan isneginf isposinf isreal istft kaiser_window kl_div kron kthvalue
layer_norm lcm ldexp le lerp less less_equal lgamma linspace log log10 log1p log2 log_normal_
log_softmax logaddexp logaddexp2 logcumsumexp logdet logical_and logical_not logical_or logical_xor
logit logspace logsumexp long lstm lstm_cell lt margin_ranking_loss masked_fill masked_scatter
masked_select matmul matrix_exp matrix_power max max_pool1d max_pool1d_with_indices max_pool2d
max_pool3d maximum mean median meshgrid min minimum mm mode moveaxis movedim msort mul multinomial
multiply mv mvlgamma nan_to_num nanmean nanmedian nanquantile nansum narrow narrow_copy
native_dropout ne neg negative new new_empty new_full new_ones new_tensor new_zeros nextafter
nonzero nonzero_static norm norm_except_dim normal normal_ not_equal nuclear_norm ones ones_like
orgqr ormqr outer pairwise_distance pdist permute permute_copy pinverse pixel_shuffle
pixel_unshuffle poisson poisson_nll_loss polar polygamma positive pow prelu prod put qr quantile
rad2deg rand rand_like randint randint_like randn randn_like random_ randperm range ravel real
reciprocal relu remainder renorm repeat repeat_interleave reshape reshape_as resolve_conj
resolve_neg rms_norm rnn_relu rnn_relu_cell rnn_tanh rnn_tanh_cell roll rot90 round row_stack rrelu
rsqrt rsub scalar_tensor scatter scatter_add scatter_reduce searchsorted select select_copy
select_scatter selu sgn short sigmoid sign signbit sin sinc sinh slice_copy slice_scatter slogdet
softmax sort split split_copy split_with_sizes split_with_sizes_copy sqrt square squeeze
squeeze_copy stack std std_mean stft sub subtract sum sum_to_size svd swapaxes swapdims t t_copy
take take_along_dim tan tanh tensor tensor_split tensordot threshold tile to topk trace transpose
transpose_copy trapezoid trapz triangular_solve tril tril_indices triplet_margin_loss triu
triu_indices true_divide trunc type type_as unbind unbind_copy unflatten unfold unfold_copy uniform_
unique_consecutive unique_dim unsafe_chunk unsafe_split unsafe_split_with_sizes unsqueeze
unsqueeze_copy vander var var_mean vdot view view_as view_as_complex view_as_complex_copy
view_as_real view_as_real_copy view_copy vsplit vstack where xlogy zero_ zeros zeros_like
"""
NN = """
adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool2d adaptive_max_pool3d avg_pool2d
avg_pool3d binary_cross_entropy col2im cross_entropy_loss elu gelu glu hardsigmoid hardswish
hardtanh huber_loss im2col l1_loss leaky_relu linear log_sigmoid max_pool2d_with_indices
max_pool3d_with_indices max_unpool2d max_unpool3d mish mse_loss multi_margin_loss
multilabel_margin_loss nll_loss nll_loss2d nll_loss_nd one_hot pad pad_sequence reflection_pad1d
reflection_pad2d reflection_pad3d relu6 replication_pad1d replication_pad2d replication_pad3d
scaled_dot_product_attention silu smooth_l1_loss soft_margin_loss softplus softshrink
upsample_bicubic2d upsample_bilinear2d upsample_linear1d upsample_nearest1d upsample_nearest2d
upsample_nearest3d upsample_trilinear3d
"""
LINALG = """
cholesky cholesky_ex cond cross det diagonal eig eigh eigvals eigvalsh householder_product inv
inv_ex ldl_factor ldl_factor_ex lstsq lu lu_factor lu_factor_ex matmul matrix_exp matrix_norm
matrix_power matrix_rank multi_dot norm pinv qr slogdet solve solve_ex solve_triangular svd svdvals
tensorinv tensorsolve vander vecdot vector_norm
"""
SPECIAL = """
airy_ai bessel_j0 bessel_j1 bessel_y0 bessel_y1 chebyshev_polynomial_t chebyshev_polynomial_u
chebyshev_polynomial_v chebyshev_polynomial_w digamma entr erf erfc erfcx erfinv exp2 expit expm1
gammainc gammaincc gammaln hermite_polynomial_h hermite_polynomial_he i0 i0e i1 i1e
laguerre_polynomial_l legendre_polynomial_p log1p log_ndtr log_softmax logit logsumexp
modified_bessel_i0 modified_bessel_i1 modified_bessel_k0 modified_bessel_k1 multigammaln ndtr ndtri
polygamma psi round scaled_modified_bessel_k0 scaled_modified_bessel_k1
shifted_chebyshev_polynomial_t shifted_chebyshev_polynomial_u shifted_chebyshev_polynomial_v
shifted_chebyshev_polynomial_w sinc softmax spherical_bessel_j0 xlog1py xlogy zeta
"""
FFT = """
fft fft2 fftfreq fftn fftshift hfft hfft2 hfftn ifft ifft2 ifftn ifftshift ihfft ihfft2 ihfftn irfft
irfft2 irfftn rfft rfft2 rfftfreq rfftn
"""
NUMPY = """
absolute add all amax amin any arange arccos arccosh arcsin arcsinh arctan arctan2 arctanh argmax
argmin argsort around array asanyarray asarray ascontiguousarray astype bitwise_and bitwise_count
bitwise_or bitwise_xor broadcast_to cbrt ceil clip column_stack concatenate conjugate copy copysign
cos cosh cumprod cumsum deg2rad degrees diff divide dot einsum empty empty_like equal exp exp2
expand_dims expm1 eye fabs flip float_power floor floor_divide fmax fmin fmod full full_like gcd
greater greater_equal heaviside hstack hypot identity inner invert isclose isfinite isinf isnan
isnat kron lcm ldexp left_shift less less_equal linspace log log10 log1p log2 logaddexp logaddexp2
logical_and logical_not logical_or logical_xor matmul matrix_transpose max maximum mean min minimum
moveaxis multiply negative nextafter not_equal ones ones_like outer positive power prod rad2deg
radians ravel reciprocal remainder repeat reshape right_shift rint roll round searchsorted sign
signbit sin sinh sort spacing sqrt square squeeze stack std subtract sum swapaxes take tan tanh
tensordot tile trace transpose tril triu trunc var vstack where zeros zeros_like
"""
NDARRAY = """
all any argmax argmin argsort astype clip copy cumprod cumsum dot flatten max mean min prod ravel
repeat reshape round squeeze std sum swapaxes take trace transpose var
"""
OPERATORS = """
add sub mul div truediv floordiv mod matmul and or xor lshift rshift invert eq ne lt le gt ge
iadd isub imul idiv ifloordiv imod iand ior ixor ilshift irshift radd rmul rand ror rxor
getitem setitem bool int float index
"""
# Methods that give Python data, and attributes.
QUERIES = """
item tolist size dim numel stride storage_offset is_contiguous is_nonzero equal allclose
is_floating_point is_complex
"""
ATTRIBUTES = "T mT H mH real imag data shape ndim dtype device layout requires_grad"
ARRAY_ATTRIBUTES = "T mT real imag shape ndim size dtype"
# Private in torch, and called by its own Python. A program names them without the underscore.
PRIVATE = """
_is_all_true _is_any_true _assert_async _unique _unique2 _safe_softmax _standard_gamma
_sample_dirichlet _weight_norm _pack_padded_sequence _pad_packed_sequence _grouped_mm
_native_multi_head_attention _transformer_encoder_layer_fwd _addmm_activation _int_mm
"""
# Each with `_foreach_` before it in torch, and `foreach_` in a program.
FOREACH = """
abs add addcdiv addcmul clamp_max clamp_min copy div exp lerp log max maximum minimum mul neg norm
pow reciprocal rsqrt sigmoid sign sqrt sub tanh zero
"""
PRIVATE_NN = """
_upsample_bicubic2d_aa _upsample_bilinear2d_aa _upsample_nearest_exact1d _upsample_nearest_exact2d
_upsample_nearest_exact3d
"""
MATH = """
acos acosh asin asinh atan atan2 atanh cbrt ceil copysign cos cosh degrees erf erfc exp exp2 expm1
fabs floor fmod frexp fsum gamma gcd hypot isclose isfinite isinf isnan isqrt lcm ldexp lgamma log
log10 log1p log2 modf nextafter pow prod radians remainder sin sinh sqrt tan tanh trunc
"""
