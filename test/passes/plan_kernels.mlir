// RUN: torchloom-opt %s --loom-to-plans-pipeline | torchloom-opt | FileCheck %s
// RUN: torchloom-opt %s --loom-to-kernels-pipeline --loom-plan-kernels=l1-bytes=65536 | FileCheck %s --check-prefix LARGER-CACHE
// RUN: sed s/x86-64-v3/x86-64-v4/ %s | torchloom-opt --loom-to-plans-pipeline | FileCheck %s --check-prefix WIDER
// RUN: sed s/x86-64-v3/x86-64/ %s | torchloom-opt --loom-pack-weights | FileCheck %s --check-prefix FEW-REGISTERS
// RUN: torchloom-opt %s --loom-pack-weights=block=32 | FileCheck %s --check-prefix BLOCK

#same = affine_map<(i, j) -> (i, j)>
#row = affine_map<(i, j) -> (i)>
#turned = affine_map<(i, j) -> (j, i)>

module attributes {torchloom.target = "x86-64-v3"} {
  // CHECK-LABEL: @pool
  // CHECK: #loom.plan<separable<tile = [1, 4, 112], tiles_per_task = 16, lanes = 8, registers = 4, passes = [rows<dim = 1>, sliding<dim = 2>]>>
  // LARGER-CACHE: #loom.plan<separable<tile = [1, 9, 112], tiles_per_task = 8, lanes = 8,
  // WIDER: #loom.plan<separable<tile = [1, 4, 112], tiles_per_task = 16, lanes = 16,
  func.func @pool(%x: tensor<3x224x224xf32>) -> tensor<3x112x112xf32> {
    %out = tensor.empty() : tensor<3x112x112xf32>
    %y = loom.separable "max" [#loom.axis<dim = 1, taps = 3, stride = 2, padding = 1>, #loom.axis<dim = 2, taps = 3, stride = 2, padding = 1>] ins(%x : tensor<3x224x224xf32>) outs(%out : tensor<3x112x112xf32>) -> tensor<3x112x112xf32>
    return %y : tensor<3x112x112xf32>
  }

  // CHECK-LABEL: @wide_stride
  // CHECK: passes = [bands<dim = 1, registers = 2>]
  func.func @wide_stride(%x: tensor<256x256xf32>) -> tensor<256x32xf32> {
    %out = tensor.empty() : tensor<256x32xf32>
    %y = loom.separable "sum" [#loom.axis<dim = 1, taps = 8, stride = 8>] ins(%x : tensor<256x256xf32>) outs(%out : tensor<256x32xf32>) -> tensor<256x32xf32>
    return %y : tensor<256x32xf32>
  }

  // CHECK-LABEL: @transpose
  // CHECK: #loom.plan<transposed<tile = [64, 64], {{.*}} loops = {{\[\[}}0], [1]], along = 0>>
  func.func @transpose(%x: tensor<512x256xf32>) -> tensor<256x512xf32> {
    %out = tensor.empty() : tensor<256x512xf32>
    %y = linalg.generic {indexing_maps = [#turned, #same], iterator_types = ["parallel", "parallel"]} ins(%x : tensor<512x256xf32>) outs(%out : tensor<256x512xf32>) {
    ^bb0(%a: f32, %unused: f32):
      linalg.yield %a : f32
    } -> tensor<256x512xf32>
    return %y : tensor<256x512xf32>
  }

  // CHECK-LABEL: @dynamic_rows
  // CHECK: #loom.plan<pointwise<when = "run0 >= 8 and run0 <= 256", {{.*}} vectorize = "few_terms">,
  // CHECK-SAME: pointwise<tile = ["max(16384 // max(1, run0), 1)"], {{.*}} vectorize = "terms">>
  func.func @dynamic_rows(%x: tensor<64x?xf32>, %start: tensor<64xf32>) -> tensor<64xf32> {
    %y = linalg.generic {indexing_maps = [#same, #row], iterator_types = ["parallel", "reduction"]} ins(%x : tensor<64x?xf32>) outs(%start : tensor<64xf32>) {
    ^bb0(%a: f32, %total: f32):
      %b = arith.addf %total, %a : f32
      linalg.yield %b : f32
    } -> tensor<64xf32>
    return %y : tensor<64xf32>
  }

  // The weights are packed, and the input is copied to channels last. The result keeps its layout.
  // CHECK-LABEL: @convolution
  // CHECK: torchloom.order = array<i64: 0, 1, 2, 3, 4, 5, 6>, torchloom.plan = #loom.plan<transposed<
  // CHECK: torchloom.order = array<i64: 0, 2, 3, 1>, torchloom.plan = #loom.plan<transposed<
  // CHECK: loom.convolution [{{.*}} tensor<1x1x4x3x3x32x16xf32>)
  // CHECK: torchloom.order = array<i64: 0, 1, 2, 3>, torchloom.plan = #loom.plan<direct<{{.*}} pixels = 6,
  // WIDER: loom.convolution [{{.*}} tensor<1x1x1x3x3x32x64xf32>)
  // WIDER: #loom.plan<direct<{{.*}} lanes = 16, {{.*}} pixels = 6,
  // FEW-REGISTERS: loom.convolution [{{.*}} tensor<1x1x8x3x3x32x8xf32>)
  // BLOCK: loom.convolution [{{.*}} tensor<1x1x2x3x3x32x32xf32>)
  func.func @convolution(%x: tensor<1x32x28x28xf32>, %w: tensor<1x1x64x3x3x32xf32>) -> tensor<1x64x26x26xf32> {
    %out = tensor.empty() : tensor<1x64x26x26xf32>
    %y = loom.convolution unpacked [#loom.axis<dim = 2, taps = 3>, #loom.axis<dim = 3, taps = 3>] ins(%x, %w : tensor<1x32x28x28xf32>, tensor<1x1x64x3x3x32xf32>) outs(%out : tensor<1x64x26x26xf32>) -> tensor<1x64x26x26xf32>
    return %y : tensor<1x64x26x26xf32>
  }
}
