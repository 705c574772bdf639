// RUN: torchloom-opt %s --split-input-file --loom-to-loops-pipeline | FileCheck %s

#same = affine_map<(i) -> (i)>

// Two kernels that differ only in an attribute are not one function.
// CHECK-DAG: math.fma {{[^{]*}} {torchloom.may_unfuse} : vector
// CHECK-DAG: math.fma {{[^{]*}} : vector
func.func @main(%x: tensor<64xf32>, %y: tensor<64xf32>) -> (tensor<64xf32>, tensor<64xf32>) {
  %out = tensor.empty() : tensor<64xf32>
  %0 = linalg.generic {indexing_maps = [#same, #same], iterator_types = ["parallel"]} ins(%x : tensor<64xf32>) outs(%out : tensor<64xf32>) {
  ^bb0(%a: f32, %unused: f32):
    %b = math.fma %a, %a, %a {torchloom.may_unfuse} : f32
    linalg.yield %b : f32
  } -> tensor<64xf32>
  %1 = linalg.generic {indexing_maps = [#same, #same], iterator_types = ["parallel"]} ins(%y : tensor<64xf32>) outs(%out : tensor<64xf32>) {
  ^bb0(%a: f32, %unused: f32):
    %b = math.fma %a, %a, %a : f32
    linalg.yield %b : f32
  } -> tensor<64xf32>
  return %0, %1 : tensor<64xf32>, tensor<64xf32>
}

// -----

// CHECK-LABEL: // -----
// CHECK: arith.addf {{.*}} : vector<{{[0-9]+}}xf32>
func.func @main(%x: tensor<4096xf32>, %start: tensor<f64>) -> tensor<f64> {
  %0 = linalg.generic {indexing_maps = [affine_map<(i) -> (i)>, affine_map<(i) -> ()>], iterator_types = ["reduction"]} ins(%x : tensor<4096xf32>) outs(%start : tensor<f64>) {
  ^bb0(%a: f32, %total: f64):
    %term = arith.extf %a : f32 to f64
    %b = arith.addf %total, %term {torchloom.float32_terms} : f64
    linalg.yield %b : f64
  } -> tensor<f64>
  return %0 : tensor<f64>
}

// -----

// A fastmath flag does not narrow a sum.
// CHECK-LABEL: // -----
// CHECK-NOT: arith.addf {{.*}}f32
// CHECK: arith.addf {{.*}} : vector<{{[0-9]+}}xf64>
// CHECK-NOT: arith.addf {{.*}}f32
func.func @main(%x: tensor<4096xf32>, %start: tensor<f64>) -> tensor<f64> {
  %0 = linalg.generic {indexing_maps = [affine_map<(i) -> (i)>, affine_map<(i) -> ()>], iterator_types = ["reduction"]} ins(%x : tensor<4096xf32>) outs(%start : tensor<f64>) {
  ^bb0(%a: f32, %total: f64):
    %term = arith.extf %a : f32 to f64
    %b = arith.addf %total, %term fastmath<afn> : f64
    linalg.yield %b : f64
  } -> tensor<f64>
  return %0 : tensor<f64>
}
