// RUN: torchloom-opt %s | torchloom-opt | filecheck %s --check-prefix=SAME
// RUN: torchloom-opt %s --torch-lower-to-backend-contract | filecheck %s

// SAME: torch.aten._make_per_tensor_quantized_tensor {{.*}} -> !torch.vtensor<[3,4],!torch.quint8>

// CHECK-LABEL: @product
// CHECK-NOT: !torch.q
// CHECK: %[[SUMS:.*]] = torch.operator "torch.torchloom.integer_matmul"(%x, %y,
// CHECK: %[[FLOATS:.*]] = torch.operator "torch.torchloom.dequantize"(%[[SUMS]],
// CHECK: %[[STEPS:.*]] = torch.operator "torch.torchloom.quantize"(%[[FLOATS]],
// CHECK: %[[ZERO:.*]] = torch.vtensor.literal(dense<3> : tensor<si16>)
// CHECK: %[[RECTIFIED:.*]] = torch.aten.maximum %[[STEPS]], %[[ZERO]]
// CHECK: return %[[RECTIFIED]]
func.func @product(%x: !torch.vtensor<[3,4],ui8>, %y: !torch.vtensor<[4,2],si8>) -> !torch.vtensor<[3,2],si16> {
  %scale = torch.constant.float 0.5
  %zero = torch.constant.int 3
  %none = torch.constant.int 0
  %dtype = torch.constant.int -1
  %0 = torch.aten._make_per_tensor_quantized_tensor %x, %scale, %zero : !torch.vtensor<[3,4],ui8>, !torch.float, !torch.int -> !torch.vtensor<[3,4],!torch.quint8>
  %1 = torch.aten._make_per_tensor_quantized_tensor %y, %scale, %none : !torch.vtensor<[4,2],si8>, !torch.float, !torch.int -> !torch.vtensor<[4,2],!torch.qint8>
  %2 = torch.aten.mm %0, %1 : !torch.vtensor<[3,4],!torch.quint8>, !torch.vtensor<[4,2],!torch.qint8> -> !torch.vtensor<[3,2],si32>
  %3 = torch.aten._make_per_tensor_quantized_tensor %2, %scale, %none : !torch.vtensor<[3,2],si32>, !torch.float, !torch.int -> !torch.vtensor<[3,2],!torch.qint32>
  %4 = torch.aten.dequantize.self %3 : !torch.vtensor<[3,2],!torch.qint32> -> !torch.vtensor<[3,2],f32>
  %5 = torch.aten.quantize_per_tensor %4, %scale, %zero, %dtype : !torch.vtensor<[3,2],f32>, !torch.float, !torch.int, !torch.int -> !torch.vtensor<[3,2],!torch.qint16>
  %6 = torch.aten.relu %5 : !torch.vtensor<[3,2],!torch.qint16> -> !torch.vtensor<[3,2],!torch.qint16>
  %7 = torch.aten.int_repr %6 : !torch.vtensor<[3,2],!torch.qint16> -> !torch.vtensor<[3,2],si16>
  return %7 : !torch.vtensor<[3,2],si16>
}
