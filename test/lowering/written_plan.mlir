// RUN: torchloom-opt %s --loom-to-loops-pipeline | FileCheck %s

// A plan on an op goes to its kernel, and the loops follow it: 64 / 8 tiles, in vectors of 4 lanes.
// CHECK: func.func private @separable_0({{.*}} attributes {torchloom.plan = #loom.plan<separable<tile = [8, 16], lanes = 4, passes = [sliding<dim = 1>]>>}
// CHECK-DAG: %[[TILES:.*]] = arith.constant 8 : index
// CHECK: scf.parallel ({{.*}}) = ({{.*}}) to (%[[TILES]])
// CHECK: arith.maximumf {{.*}} : vector<4xf32>
// CHECK: {torchloom.threaded}
func.func @main(%x: tensor<64x32xf32>) -> tensor<64x16xf32> {
  %out = tensor.empty() : tensor<64x16xf32>
  %y = loom.separable "max" [#loom.axis<dim = 1, taps = 2, stride = 2>] ins(%x : tensor<64x32xf32>) outs(%out : tensor<64x16xf32>)
    {torchloom.plan = #loom.plan<separable<tile = [8, 16], lanes = 4, passes = [sliding<dim = 1>]>>} -> tensor<64x16xf32>
  return %y : tensor<64x16xf32>
}
