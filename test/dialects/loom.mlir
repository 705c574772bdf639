// RUN: torchloom-opt %s --mlir-print-op-generic -o %t
// RUN: FileCheck %s --check-prefix GENERIC --input-file %t
// RUN: torchloom-opt %t | FileCheck %s

// GENERIC: "loom.separable"(%x, %out) <{
// GENERIC-SAME: combiner = "max"

// CHECK: func.func @window(%x: tensor<8x8xf32>, %out: tensor<4x6xf32>) -> tensor<4x6xf32> {
func.func @window(%x: tensor<8x8xf32>, %out: tensor<4x6xf32>) -> tensor<4x6xf32> {
  // CHECK: %y = loom.separable "max" [#loom.axis<dim = 0, taps = 3, stride = 2, padding = 1>, #loom.axis<dim = 1, taps = 2, dilation = 2>] ins(%x : tensor<8x8xf32>) outs(%out : tensor<4x6xf32>) -> tensor<4x6xf32>
  %y = loom.separable "max" [#loom.axis<dim = 0, taps = 3, stride = 2, padding = 1>, #loom.axis<dim = 1, taps = 2, dilation = 2>] ins(%x : tensor<8x8xf32>) outs(%out : tensor<4x6xf32>) -> tensor<4x6xf32>
  // CHECK: return %y : tensor<4x6xf32>
  return %y : tensor<4x6xf32>
}

// CHECK: func.func @tables(%x: tensor<?xf32>, %limit: index, %first: tensor<4xi32>, %last: tensor<4xi32>, %weights: tensor<4x?xf32>, %out: tensor<4xf32>) -> tensor<4xf32> {
func.func @tables(%x: tensor<?xf32>, %limit: index, %first: tensor<4xi32>, %last: tensor<4xi32>, %weights: tensor<4x?xf32>, %out: tensor<4xf32>) -> tensor<4xf32> {
  // An earlier spelling gave the number of tables in place of the kind.
  // CHECK: %y = loom.separable "sum" [#loom.axis<dim = 0, kind = weighted>] ins(%x : tensor<?xf32>) tables(%limit, %first, %last, %weights : index, tensor<4xi32>, tensor<4xi32>, tensor<4x?xf32>) outs(%out : tensor<4xf32>) -> tensor<4xf32>
  %y = loom.separable "sum" [#loom.axis<dim = 0, tables = 4>] ins(%x : tensor<?xf32>) tables(%limit, %first, %last, %weights : index, tensor<4xi32>, tensor<4xi32>, tensor<4x?xf32>) outs(%out : tensor<4xf32>) -> tensor<4xf32>
  // CHECK: return %y : tensor<4xf32>
  return %y : tensor<4xf32>
}

// CHECK-LABEL: func.func @suppress
func.func @suppress(%boxes: tensor<?x4xf32>, %groups: tensor<?xi64>, %threshold: f64, %limit: index, %out: tensor<?xi1>) -> tensor<?xi1> {
  // CHECK: %y = loom.suppress above %threshold limit %limit ins(%boxes, %groups : tensor<?x4xf32>, tensor<?xi64>) outs(%out : tensor<?xi1>) -> tensor<?xi1>
  %y = loom.suppress above %threshold limit %limit ins(%boxes, %groups : tensor<?x4xf32>, tensor<?xi64>) outs(%out : tensor<?xi1>) -> tensor<?xi1>
  return %y : tensor<?xi1>
}

// CHECK-LABEL: func.func @spread
func.func @spread(%x: tensor<1x3x?xf32>, %at: tensor<1x2x?xi32>, %weights: tensor<1x2x?xf32>, %out: tensor<1x3x4x5xf32>) -> tensor<1x3x4x5xf32> {
  // CHECK: %y = loom.spread ins(%x, %at, %weights : tensor<1x3x?xf32>, tensor<1x2x?xi32>, tensor<1x2x?xf32>) outs(%out : tensor<1x3x4x5xf32>) -> tensor<1x3x4x5xf32>
  %y = loom.spread ins(%x, %at, %weights : tensor<1x3x?xf32>, tensor<1x2x?xi32>, tensor<1x2x?xf32>) outs(%out : tensor<1x3x4x5xf32>) -> tensor<1x3x4x5xf32>
  return %y : tensor<1x3x4x5xf32>
}

// CHECK-LABEL: func.func @atomic
func.func @atomic(%x: i32, %buffer: memref<?xi32>, %i: index) {
  // CHECK: loom.atomic "max" %x, %buffer[%i] : i32, memref<?xi32>
  loom.atomic "max" %x, %buffer[%i] : i32, memref<?xi32>
  return
}
