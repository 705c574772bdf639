builtin.module attributes {torchloom.target = "cuda"} {
  func.func @main(%0: memref<3x70xf32> {torchloom.name = "x"}, %1: memref<3x70xi64> {torchloom.name = "i"}) -> (memref<3x70xf32>, memref<3x4xf32>) {
    %2 = memref.alloc() : memref<960xi8>
    %3 = memref.reinterpret_cast %0 to offset: [0], sizes: [210], strides: [1] : memref<3x70xf32> to memref<210xf32>
    %4 = memref.reinterpret_cast %1 to offset: [0], sizes: [210], strides: [1] : memref<3x70xi64> to memref<210xi64>
    %5 = memref.alloc() : memref<3x70xf32>
    %6 = memref.reinterpret_cast %5 to offset: [0], sizes: [210], strides: [1] : memref<3x70xf32> to memref<210xf32>
    %7 = memref.alloc() : memref<3x4xf32>
    %8 = memref.reinterpret_cast %7 to offset: [0], sizes: [12], strides: [1] : memref<3x4xf32> to memref<12xf32>
    %9 = arith.constant 896 : index
    %10 = memref.view %2[%9][] : memref<960xi8> to memref<3xf32>
    func.call @pointwise_0(%3, %10) : (memref<210xf32>, memref<3xf32>) -> ()
    %11 = arith.constant 0 : index
    %12 = memref.view %2[%11][] : memref<960xi8> to memref<210xf32>
    func.call @pointwise_1(%3, %10, %12) : (memref<210xf32>, memref<3xf32>, memref<210xf32>) -> ()
    %13 = arith.constant 896 : index
    %14 = memref.view %2[%13][] : memref<960xi8> to memref<3xf32>
    func.call @pointwise_2(%12, %14) : (memref<210xf32>, memref<3xf32>) -> ()
    func.call @pointwise_3(%14, %12, %6) : (memref<3xf32>, memref<210xf32>, memref<210xf32>) -> ()
    func.call @scatter_4(%4, %3, %8) : (memref<210xi64>, memref<210xf32>, memref<12xf32>) -> ()
    func.return %5, %7 : memref<3x70xf32>, memref<3x4xf32>
  }
  func.func private @pointwise_0(%0: memref<210xf32>, %1: memref<3xf32>) {
    %2 = arith.constant 0xff800000 : f32
    %3 = arith.constant 0 : index
    %4 = arith.constant 1 : index
    %5 = arith.constant 3 : index
    %6 = arith.constant 70 : index
    %7 = arith.constant 70 : i32
    scf.parallel (%8) = (%3) to (%4) step (%4) {
      scf.parallel (%9) = (%3) to (%5) step (%4) {
        %10 = arith.index_cast %9 : index to i32
        %11 = arith.muli %7, %10 : i32
        %12 = scf.for %13 = %3 to %6 step %4 iter_args(%14 = %2) -> (f32) {
          %15 = arith.index_cast %13 : index to i32
          %16 = arith.addi %11, %15 : i32
          %17 = arith.index_cast %16 : i32 to index
          %18 = memref.load %0[%17] : memref<210xf32>
          %19 = arith.maximumf %2, %18 fastmath<nsz> : f32
          %20 = arith.maximumf %14, %19 fastmath<nsz> : f32
          scf.yield %20 : f32
        } {torchloom.team = 32 : i64}
        %21 = arith.maximumf %2, %12 fastmath<nsz> : f32
        %22 = arith.index_cast %10 : i32 to index
        memref.store %21, %1[%22] : memref<3xf32>
        scf.reduce
      } {torchloom.team = 32 : i64}
      scf.reduce
    } {torchloom.block = 128 : i64, torchloom.threaded}
    func.return
  }
  func.func private @pointwise_1(%0: memref<210xf32>, %1: memref<3xf32>, %2: memref<210xf32>) {
    %3 = arith.constant 0 : index
    %4 = arith.constant 2 : index
    %5 = arith.constant 1 : index
    %6 = arith.constant 128 : i32
    %7 = arith.constant -128 : i32
    %8 = arith.constant 210 : i32
    %9 = arith.constant 70 : i32
    %10 = arith.constant -1.040000e+02 : f32
    %11 = arith.constant 8.900000e+01 : f32
    %12 = arith.constant 0.000000e+00 : f32
    %13 = arith.constant 1.44269502 : f32
    %14 = arith.constant -0.693359375 : f32
    %15 = arith.constant 0.000212194442 : f32
    %16 = arith.constant 0.00138825155 : f32
    %17 = arith.constant 0.00836653821 : f32
    %18 = arith.constant 4.166720e-02 : f32
    %19 = arith.constant 0.166665435 : f32
    %20 = arith.constant 0.49999997 : f32
    %21 = arith.constant 1 : i32
    %22 = arith.constant 1.000000e+00 : f32
    %23 = arith.constant 127 : i32
    %24 = arith.constant 23 : i32
    scf.parallel (%25) = (%3) to (%4) step (%5) {
      %26 = arith.index_cast %25 : index to i32
      %27 = arith.muli %7, %26 : i32
      %28 = arith.addi %27, %8 : i32
      %29 = arith.minsi %6, %28 : i32
      %30 = arith.index_cast %29 : i32 to index
      %31 = arith.muli %6, %26 : i32
      scf.parallel (%32) = (%3) to (%30) step (%5) {
        %33 = arith.index_cast %32 : index to i32
        %34 = arith.addi %31, %33 : i32
        %35 = arith.index_cast %34 : i32 to index
        %36 = memref.load %0[%35] : memref<210xf32>
        %37 = arith.divui %34, %9 : i32
        %38 = arith.index_cast %37 : i32 to index
        %39 = memref.load %1[%38] : memref<3xf32>
        %40 = arith.subf %36, %39 : f32
        %41 = arith.cmpf olt, %40, %10 : f32
        %42 = arith.cmpf ogt, %40, %11 : f32
        %43 = arith.select %42, %11, %40 : f32
        %44 = arith.select %41, %12, %43 : f32
        %45 = arith.mulf %44, %13 : f32
        %46 = math.roundeven %45 : f32
        %47 = math.fma %46, %14, %44 fastmath<afn> : f32
        %48 = math.fma %46, %15, %47 fastmath<afn> : f32
        %49 = arith.mulf %48, %48 : f32
        %50 = math.fma %16, %48, %17 fastmath<afn> : f32
        %51 = math.fma %50, %48, %18 fastmath<afn> : f32
        %52 = math.fma %51, %48, %19 fastmath<afn> : f32
        %53 = math.fma %52, %48, %20 fastmath<afn> : f32
        %54 = math.fma %49, %53, %48 fastmath<afn> : f32
        %55 = arith.fptosi %46 : f32 to i32
        %56 = arith.shrsi %55, %21 : i32
        %57 = arith.addf %54, %22 : f32
        %58 = arith.addi %56, %23 : i32
        %59 = arith.shli %58, %24 : i32
        %60 = arith.bitcast %59 : i32 to f32
        %61 = arith.mulf %57, %60 : f32
        %62 = arith.subi %55, %56 : i32
        %63 = arith.addi %62, %23 : i32
        %64 = arith.shli %63, %24 : i32
        %65 = arith.bitcast %64 : i32 to f32
        %66 = arith.mulf %61, %65 : f32
        %67 = arith.select %41, %12, %66 : f32
        memref.store %67, %2[%35] : memref<210xf32>
        scf.reduce
      } {torchloom.team = 1 : i64}
      scf.reduce
    } {torchloom.block = 128 : i64, torchloom.threaded}
    func.return
  }
  func.func private @pointwise_2(%0: memref<210xf32>, %1: memref<3xf32>) {
    %2 = arith.constant 0.000000e+00 : f32
    %3 = arith.constant 0 : index
    %4 = arith.constant 1 : index
    %5 = arith.constant 3 : index
    %6 = arith.constant 70 : index
    %7 = arith.constant 70 : i32
    scf.parallel (%8) = (%3) to (%4) step (%4) {
      scf.parallel (%9) = (%3) to (%5) step (%4) {
        %10 = arith.index_cast %9 : index to i32
        %11 = arith.muli %7, %10 : i32
        %12 = scf.for %13 = %3 to %6 step %4 iter_args(%14 = %2) -> (f32) {
          %15 = arith.index_cast %13 : index to i32
          %16 = arith.addi %11, %15 : i32
          %17 = arith.index_cast %16 : i32 to index
          %18 = memref.load %0[%17] : memref<210xf32>
          %19 = arith.addf %2, %18 : f32
          %20 = arith.addf %14, %19 : f32
          scf.yield %20 : f32
        } {torchloom.team = 32 : i64}
        %21 = arith.addf %2, %12 : f32
        %22 = arith.index_cast %10 : i32 to index
        memref.store %21, %1[%22] : memref<3xf32>
        scf.reduce
      } {torchloom.team = 32 : i64}
      scf.reduce
    } {torchloom.block = 128 : i64, torchloom.threaded}
    func.return
  }
  func.func private @pointwise_3(%0: memref<3xf32>, %1: memref<210xf32>, %2: memref<210xf32>) {
    %3 = arith.constant 0.000000e+00 : f32
    %4 = arith.constant 1.000000e+00 : f32
    %5 = arith.constant 0 : index
    %6 = arith.constant 2 : index
    %7 = arith.constant 1 : index
    %8 = arith.constant 128 : i32
    %9 = arith.constant -128 : i32
    %10 = arith.constant 210 : i32
    %11 = arith.constant 70 : i32
    scf.parallel (%12) = (%5) to (%6) step (%7) {
      %13 = arith.index_cast %12 : index to i32
      %14 = arith.muli %9, %13 : i32
      %15 = arith.addi %14, %10 : i32
      %16 = arith.minsi %8, %15 : i32
      %17 = arith.index_cast %16 : i32 to index
      %18 = arith.muli %8, %13 : i32
      scf.parallel (%19) = (%5) to (%17) step (%7) {
        %20 = arith.index_cast %19 : index to i32
        %21 = arith.addi %18, %20 : i32
        %22 = arith.index_cast %21 : i32 to index
        %23 = memref.load %1[%22] : memref<210xf32>
        %24 = arith.divui %21, %11 : i32
        %25 = arith.index_cast %24 : i32 to index
        %26 = memref.load %0[%25] : memref<3xf32>
        %27 = arith.cmpf oeq, %26, %3 : f32
        %28 = arith.divf %4, %26 : f32
        %29 = arith.select %27, %3, %28 : f32
        %30 = arith.mulf %23, %29 : f32
        memref.store %30, %2[%22] : memref<210xf32>
        scf.reduce
      } {torchloom.team = 1 : i64}
      scf.reduce
    } {torchloom.block = 128 : i64, torchloom.threaded}
    func.return
  }
  func.func private @scatter_4(%0: memref<210xi64>, %1: memref<210xf32>, %2: memref<12xf32>) {
    %3 = arith.constant 0 : i64
    %4 = arith.constant 4 : i64
    %5 = arith.constant 3 : i64
    %6 = arith.constant 0.000000e+00 : f32
    %7 = arith.constant 0 : index
    %8 = arith.constant 1 : index
    %9 = arith.constant 12 : index
    scf.parallel (%10) = (%7) to (%8) step (%8) {
      scf.parallel (%11) = (%7) to (%9) step (%8) {
        %12 = arith.index_cast %11 : index to i32
        %13 = arith.index_cast %12 : i32 to index
        memref.store %6, %2[%13] : memref<12xf32>
        scf.reduce
      } {torchloom.team = 1 : i64}
      scf.reduce
    } {torchloom.block = 128 : i64, torchloom.threaded}
    %14 = arith.constant 3 : index
    %15 = arith.constant 70 : index
    %16 = arith.constant 70 : i32
    %17 = arith.constant 4 : index
    scf.parallel (%18) = (%7) to (%8) step (%8) {
      scf.parallel (%19) = (%7) to (%14) step (%8) {
        %20 = arith.index_cast %19 : index to i32
        %21 = arith.muli %16, %20 : i32
        %22 = arith.index_cast %20 : i32 to index
        %23 = arith.muli %17, %22 : index
        scf.for %24 = %7 to %15 step %8 {
          %25 = arith.index_cast %24 : index to i32
          %26 = arith.addi %21, %25 : i32
          %27 = arith.index_cast %26 : i32 to index
          %28 = memref.load %0[%27] : memref<210xi64>
          %29 = arith.cmpi sge, %28, %3 : i64
          %30 = arith.cmpi slt, %28, %4 : i64
          %31 = arith.andi %29, %30 : i1
          cf.assert %31, "an index is out of range for a size of 4"
          %32 = arith.minsi %28, %5 : i64
          %33 = arith.maxsi %32, %3 : i64
          %34 = arith.index_cast %33 : i64 to index
          %35 = arith.index_cast %34 : index to i64
          %36 = arith.cmpi sge, %35, %3 : i64
          %37 = arith.cmpi slt, %35, %4 : i64
          %38 = arith.andi %36, %37 : i1
          cf.assert %38, "an index is outside 0 to 3"
          %39 = arith.index_cast %35 : i64 to index
          %40 = arith.addi %23, %39 : index
          %41 = memref.load %2[%40] : memref<12xf32>
          %42 = memref.load %1[%27] : memref<210xf32>
          %43 = arith.addf %41, %42 : f32
          memref.store %43, %2[%40] : memref<12xf32>
        }
        scf.reduce
      } {torchloom.team = 1 : i64}
      scf.reduce
    } {torchloom.block = 128 : i64, torchloom.threaded}
    func.return
  }
}
