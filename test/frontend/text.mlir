// RUN: torchloom-opt %s --split-input-file | FileCheck %s

// CHECK-LABEL: func.func @located
// CHECK-NEXT: torch.aten.relu
#early = loc("model.py":7:0)
module attributes {torch.debug_module_name = "Model"} {
  func.func @located(%x: !torch.vtensor<[2],f32> loc("model.py":7:0)) -> !torch.vtensor<[2],f32> {
    %0 = torch.aten.relu %x : !torch.vtensor<[2],f32> -> !torch.vtensor<[2],f32> loc(#late)
    return %0 : !torch.vtensor<[2],f32> loc(fused[#early, callsite("f"("a.py":1:2 to 3:4) at unknown)])
  } loc(#early)
} loc(#late)
#late = loc(unknown)

// -----

// CHECK-LABEL: func.func @floats
func.func @floats(%x: !torch.vtensor<[2],f32>) {
  // CHECK: torch.constant.float 1.000000e-07
  %float9.999990e-08 = torch.constant.float 9.9999999999999995E-8
  // CHECK: torch.constant.float 0x{{fff|FFF}}0000000000000
  %float-Inf = torch.constant.float 0xFFF0000000000000
  // CHECK: dense<0x{{ff|FF}}800000> : tensor<2xf32>
  %0 = arith.constant dense<0xFF800000> : tensor<2xf32>
  // CHECK: dense<"0x0000000000000080"> : tensor<2xf32>
  %1 = arith.constant dense<[0.0, -0.0]> : tensor<2xf32>
  return
}

// -----

// CHECK-LABEL: func.func @property_among_attributes
func.func @property_among_attributes() {
  // CHECK: torch.constant.int 7
  %0 = "torch.constant.int"() {value = 7 : i64} : () -> !torch.int
  return
}

// -----

func.func @weights() -> !torch.vtensor<[2],f32> {
  // CHECK: torch.vtensor.literal(dense<[1.000000e+00, 2.000000e+00]> : tensor<2xf32>)
  %0 = torch.vtensor.literal(dense_resource<torch_tensor_2_torch.float32> : tensor<2xf32>) : !torch.vtensor<[2],f32>
  return %0 : !torch.vtensor<[2],f32>
}

{-#
  dialect_resources: {
    builtin: {
      torch_tensor_2_torch.float32: "0x040000000000803F00000040"
    }
  }
#-}

// -----

// The same name, with other data.
func.func @weights() -> !torch.vtensor<[2],f32> {
  // CHECK: torch.vtensor.literal(dense<[3.000000e+00, 4.000000e+00]> : tensor<2xf32>)
  %0 = torch.vtensor.literal(dense_resource<torch_tensor_2_torch.float32> : tensor<2xf32>) : !torch.vtensor<[2],f32>
  return %0 : !torch.vtensor<[2],f32>
}

{-#
  dialect_resources: {
    builtin: {
      torch_tensor_2_torch.float32: "0x040000000000404000008040"
    }
  }
#-}

// -----

// CHECK-LABEL: func.func @flattened
func.func @flattened(%x: !torch.vtensor<[?,?],f32>) {
  %0 = torch.symbolic_int "s0" {min_val = 0, max_val = 9} : !torch.int
  %1 = torch.symbolic_int "s1" {min_val = 0, max_val = 9} : !torch.int
  // CHECK: affine_map<()[s0, s1] -> ((s0 * s1), (s0 mod s1))>
  torch.bind_symbolic_shape %x, [%0, %1], affine_map<()[s0, s1] -> (s0 * s1, s0 mod s1)> : !torch.vtensor<[?,?],f32>
  return
}
