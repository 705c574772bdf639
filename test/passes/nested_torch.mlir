// RUN: torchloom-opt %s --inline --convert-torch-onnx-to-torch --torch-rewrite-idioms --torch-refine-shapes \
// RUN:   --torch-check-symbolic-shapes --torch-fold-batch-norm --dce | FileCheck %s
// RUN: torchloom-opt %s --torch-decompose-complex-ops --canonicalize --torch-keep-order | FileCheck %s --check-prefix DECOMPOSED

!any = !torch.vtensor<*,f32>
!row = !torch.vtensor<[?],f32>
!pair = !torch.vtensor<[2],f32>

func.func private @twice(%x: !pair) -> !any {
  %0 = torch.aten.neg %x : !pair -> !any
  %1 = torch.aten.relu %0 : !any -> !any
  return %1 : !any
}

// What is yielded keeps the type of the branch's result.
// CHECK-LABEL: func.func @inline_and_refine
// CHECK: scf.if
// CHECK-NEXT: torch.aten.neg {{.*}} -> !torch.vtensor<[2],f32>
// CHECK-NEXT: torch.aten.relu {{.*}} -> !torch.vtensor<*,f32>
// CHECK-NEXT: scf.yield
func.func @inline_and_refine(%c: i1, %x: !pair, %y: !any) -> !any {
  %0 = scf.if %c -> (!any) {
    %unused = torch.aten.abs %x : !pair -> !pair
    %1 = func.call @twice(%x) : (!pair) -> !any
    scf.yield %1 : !any
  } else {
    scf.yield %y : !any
  }
  return %0 : !any
}

// CHECK-LABEL: func.func @refine_in_a_loop
// CHECK: scf.for
// CHECK-NEXT: torch.aten.neg {{.*}} -> !torch.vtensor<[2],f32>
// CHECK: torch.aten.abs {{.*}} -> !torch.vtensor<[2],f32>
func.func @refine_in_a_loop(%n: index, %x: !pair) -> !any {
  %0 = scf.for %i = %n to %n step %n iter_args(%y = %x) -> (!pair) {
    %1 = torch.aten.neg %y : !pair -> !any
    %2 = torch.aten.relu %1 : !any -> !pair
    scf.yield %2 : !pair
  }
  %3 = torch.aten.abs %0 : !pair -> !any
  return %3 : !any
}

// A branch with an assertion stays, though its result is unused.
// CHECK-LABEL: func.func @idioms
// CHECK: scf.if
// CHECK-NEXT: torch.runtime.assert
// CHECK-NEXT: torch.aten.remainder.int
func.func @idioms(%c: i1, %holds: !torch.bool, %n: !torch.int) {
  %0 = scf.if %c -> (!torch.int) {
    torch.runtime.assert %holds, "it must hold"
    %1 = torch.aten.fmod.int %n, %n : !torch.int, !torch.int -> !torch.int
    scf.yield %1 : !torch.int
  } else {
    scf.yield %n : !torch.int
  }
  return
}

// The check in the branch does not stand for the one after it.
// CHECK-LABEL: func.func @symbolic_shapes
// CHECK: scf.if
// CHECK: torch.aten.size.int
// CHECK: "arg1.size(0) must be at least 3"
// CHECK-NEXT: }
// CHECK: torch.aten.size.int
// CHECK: "arg1.size(0) must be at least 3"
func.func @symbolic_shapes(%c: i1, %x: !row) {
  %n = torch.symbolic_int "n" {min_val = 3, max_val = 9223372036854775807} : !torch.int
  scf.if %c {
    torch.bind_symbolic_shape %x, [%n], affine_map<()[s0] -> (s0)> : !row
  }
  torch.bind_symbolic_shape %x, [%n], affine_map<()[s0] -> (s0)> : !row
  return
}

// CHECK-LABEL: func.func @onnx
// CHECK: scf.if
// CHECK-NEXT: torch.aten.relu
// CHECK-NEXT: torch.tensor_static_info_cast
// CHECK-NEXT: scf.yield
func.func @onnx(%c: i1, %x: !pair, %y: !row) -> !row attributes {torch.onnx_meta.opset_version = 17 : si64} {
  %0 = scf.if %c -> (!row) {
    %1 = torch.operator "onnx.Relu"(%x) : (!pair) -> !row
    scf.yield %1 : !row
  } else {
    scf.yield %y : !row
  }
  return %0 : !row
}

!image = !torch.vtensor<[1,1,2],f32>
!one = !torch.vtensor<[1],f32>
!filter = !torch.vtensor<[1,1,1],f32>

// CHECK-LABEL: func.func @batch_norm
// CHECK: scf.if
// CHECK-NEXT: torch.vtensor.literal(dense<5.000000e-01>
// CHECK-NEXT: torch.aten.mul.Tensor
// CHECK-NEXT: torch.vtensor.literal(dense<-2.000000e+00>
// CHECK-NEXT: torch.aten.convolution
// CHECK-NEXT: scf.yield
func.func @batch_norm(%c: i1, %x: !image) -> !image {
  %weight = torch.vtensor.literal(dense<3.0> : tensor<1x1x1xf32>) : !filter
  %four = torch.vtensor.literal(dense<4.0> : tensor<1xf32>) : !one
  %none = torch.constant.none
  %false = torch.constant.bool false
  %zero = torch.constant.float 0.0
  %int0 = torch.constant.int 0
  %int1 = torch.constant.int 1
  %zeros = torch.prim.ListConstruct %int0 : (!torch.int) -> !torch.list<int>
  %ones = torch.prim.ListConstruct %int1 : (!torch.int) -> !torch.list<int>
  %0 = scf.if %c -> (!image) {
    %1 = torch.aten.convolution %x, %weight, %none, %ones, %zeros, %ones, %false, %zeros, %int1 : !image, !filter, !torch.none, !torch.list<int>, !torch.list<int>, !torch.list<int>, !torch.bool, !torch.list<int>, !torch.int -> !image
    %2:3 = torch.aten.native_batch_norm %1, %none, %none, %four, %four, %false, %zero, %zero : !image, !torch.none, !torch.none, !one, !one, !torch.bool, !torch.float, !torch.float -> !image, !any, !any
    scf.yield %2#0 : !image
  } else {
    scf.yield %x : !image
  }
  return %0 : !image
}

// DECOMPOSED-LABEL: func.func @decompose_and_simplify
// DECOMPOSED: scf.if
// DECOMPOSED-NOT: torch.aten.view
// DECOMPOSED: %[[SQUARE:.*]] = torch.aten.{{mul|pow}}{{.*}} %x, {{.*}}{torchloom.rounded}
// DECOMPOSED-NEXT: %[[CAST:.*]] = torch.tensor_static_info_cast %[[SQUARE]] {{.*}} to !torch.vtensor<*,f32>
// DECOMPOSED-NEXT: scf.yield %[[CAST]]
func.func @decompose_and_simplify(%c: i1, %x: !pair, %y: !any) -> !any {
  %0 = scf.if %c -> (!any) {
    %two = torch.constant.int 2
    %size = torch.prim.ListConstruct %two : (!torch.int) -> !torch.list<int>
    %same = torch.aten.view %x, %size : !pair, !torch.list<int> -> !pair
    %square = torch.aten.square %same : !pair -> !any
    scf.yield %square : !any
  } else {
    scf.yield %y : !any
  }
  %1 = torch.aten.floor %0 : !any -> !any
  return %1 : !any
}
