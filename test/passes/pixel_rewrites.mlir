// RUN: torchloom-opt %s --loom-tabulate-bytes --loom-split-rank-one --dce | torchloom-opt | FileCheck %s

#same = affine_map<(i) -> (i)>

// CHECK-LABEL: @function_of_a_byte
// CHECK: math.sin
// CHECK: } -> tensor<256xf32>
// CHECK-NOT: math.sin
// CHECK: tensor.extract {{.*}} : tensor<256xf32>
func.func @function_of_a_byte(%x: tensor<9000xi8>) -> tensor<9000xf32> {
  %out = tensor.empty() : tensor<9000xf32>
  %y = linalg.generic {indexing_maps = [#same, #same], iterator_types = ["parallel"]} ins(%x : tensor<9000xi8>) outs(%out : tensor<9000xf32>) {
  ^bb0(%byte: i8, %unused: f32):
    %a = arith.uitofp %byte : i8 to f32
    %b = math.sin %a : f32
    linalg.yield %b : f32
  } -> tensor<9000xf32>
  return %y : tensor<9000xf32>
}

// CHECK-LABEL: @rank_one
// CHECK: loom.separable "sum" [#loom.axis<dim = 2, kind = weighted_window, taps = 3>, #loom.axis<dim = 3, kind = weighted_window, taps = 3>]
func.func @rank_one(%x: tensor<1x1x30x30xf32>) -> tensor<1x1x28x28xf32> {
  %w = arith.constant dense<[[[[[[1.0], [2.0], [1.0]], [[0.0], [0.0], [0.0]], [[-1.0], [-2.0], [-1.0]]]]]]> : tensor<1x1x1x3x3x1xf32>
  %out = tensor.empty() : tensor<1x1x28x28xf32>
  %y = loom.convolution unpacked [#loom.axis<dim = 2, taps = 3>, #loom.axis<dim = 3, taps = 3>] ins(%x, %w : tensor<1x1x30x30xf32>, tensor<1x1x1x3x3x1xf32>) outs(%out : tensor<1x1x28x28xf32>) -> tensor<1x1x28x28xf32>
  return %y : tensor<1x1x28x28xf32>
}
