// RUN: torchloom-opt %s --split-input-file --convert-torch-onnx-to-torch --verify-diagnostics | FileCheck %s

// A size that passes through tensors is a size again.
// CHECK-LABEL: func.func @flatten
// CHECK-SAME: -> !torch.vtensor<[?,12],f32> {
// CHECK: %[[N:.*]] = torch.aten.size.int %x
// CHECK: %[[SHAPE:.*]] = torch.prim.ListConstruct %[[N]], %int12
// CHECK-NEXT: %[[Y:.*]] = torch.aten.view %x, %[[SHAPE]]
// CHECK-NEXT: func.return %[[Y]]
func.func @flatten(%x: !torch.vtensor<[?,3,4],f32>) -> !torch.vtensor attributes {torch.onnx_meta.opset_version = 17 : si64} {
  %rest = torch.operator "onnx.Constant"() {torch.onnx.value = dense<-1> : tensor<1xsi64>} : () -> !torch.vtensor<[1],si64>
  %batch = torch.operator "onnx.Shape"(%x) {torch.onnx.end = 1 : si64} : (!torch.vtensor<[?,3,4],f32>) -> !torch.vtensor<[1],si64>
  %shape = torch.operator "onnx.Concat"(%batch, %rest) {torch.onnx.axis = 0 : si64} : (!torch.vtensor<[1],si64>, !torch.vtensor<[1],si64>) -> !torch.vtensor<[2],si64>
  %y = torch.operator "onnx.Reshape"(%x, %shape) : (!torch.vtensor<[?,3,4],f32>, !torch.vtensor<[2],si64>) -> !torch.vtensor
  return %y : !torch.vtensor
}

// -----

// The regions are else_branch, then then_branch.
// CHECK-LABEL: func.func @branch
// CHECK-NEXT: %[[Y:.*]] = torch.aten.relu %x
// CHECK-NEXT: func.return %[[Y]]
func.func @branch(%x: !torch.vtensor<[2],f32>) -> !torch.vtensor<[2],f32> attributes {torch.onnx_meta.opset_version = 17 : si64} {
  %true = torch.operator "onnx.Constant"() {torch.onnx.value = dense<true> : tensor<i1>} : () -> !torch.vtensor<[],i1>
  %y = torch.operator "onnx.If"(%true) : (!torch.vtensor<[],i1>) -> !torch.vtensor<[2],f32> {
    torch.operator_terminator %x : !torch.vtensor<[2],f32>
  }, {
    %0 = torch.operator "onnx.Relu"(%x) : (!torch.vtensor<[2],f32>) -> !torch.vtensor<[2],f32>
    torch.operator_terminator %0 : !torch.vtensor<[2],f32>
  }
  return %y : !torch.vtensor<[2],f32>
}

// -----

// expected-error @+1 {{torch.onnx_meta.opset_version is missing}}
func.func @unsupported(%x: !torch.vtensor<[2,2],f32>) {
  // expected-error @+1 {{'onnx.Bernoulli' is not supported}}
  %0 = torch.operator "onnx.Bernoulli"(%x) : (!torch.vtensor<[2,2],f32>) -> !torch.vtensor<[],f32>
  // expected-error @+1 {{'onnx.Elu' is not supported with alpha = 'one'}}
  %1 = torch.operator "onnx.Elu"(%x) {torch.onnx.alpha = "one"} : (!torch.vtensor<[2,2],f32>) -> !torch.vtensor<[2,2],f32>
  return
}
