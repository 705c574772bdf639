; A parallel loop on the threads of OpenMP, with the interface of the one in `thread_pool.ll`.

@start_team = internal global ptr null ; GOMP_parallel

; task, environment, count, chunk, the first iteration that nobody has claimed, threads that joined
%job = type {ptr, ptr, i64, i64, i64, i64}

define void @torchloom_set_team_starter(ptr %function) {
entry:
  store ptr %function, ptr @start_team
  ret void
}

define void @torchloom_parallel_for(ptr %task, ptr %environment, i64 %count, i64 %threads) {
entry:
  %job = alloca %job, align 64
  %is_small = icmp sle i64 %threads, 1
  br i1 %is_small, label %alone, label %together

alone:
  call void %task(ptr %environment, i64 0, i64 %count, i64 0)
  ret void

together:
  %pieces = mul i64 %threads, 16
  %piece = udiv i64 %count, %pieces
  %chunk = call i64 @llvm.umax.i64(i64 %piece, i64 1)
  %with_task = insertvalue %job zeroinitializer, ptr %task, 0
  %with_environment = insertvalue %job %with_task, ptr %environment, 1
  %with_count = insertvalue %job %with_environment, i64 %count, 2
  %whole = insertvalue %job %with_count, i64 %chunk, 3
  store %job %whole, ptr %job
  %start_team = load ptr, ptr @start_team
  %members = trunc i64 %threads to i32
  call void %start_team(ptr @member, ptr %job, i32 %members, i32 0)
  ret void
}

; Claims chunks of the job until none is left.
define internal void @member(ptr %job) {
entry:
  %task = load ptr, ptr %job
  %environment_field = getelementptr %job, ptr %job, i64 0, i32 1
  %environment = load ptr, ptr %environment_field
  %count_field = getelementptr %job, ptr %job, i64 0, i32 2
  %count = load i64, ptr %count_field
  %chunk_field = getelementptr %job, ptr %job, i64 0, i32 3
  %chunk = load i64, ptr %chunk_field
  %next = getelementptr %job, ptr %job, i64 0, i32 4
  %joined = getelementptr %job, ptr %job, i64 0, i32 5
  %thread = atomicrmw add ptr %joined, i64 1 monotonic
  br label %claim

claim:
  %begin = atomicrmw add ptr %next, i64 %chunk monotonic
  %is_left = icmp slt i64 %begin, %count
  br i1 %is_left, label %run, label %done

run:
  %beyond = add i64 %begin, %chunk
  %end = call i64 @llvm.smin.i64(i64 %beyond, i64 %count)
  call void %task(ptr %environment, i64 %begin, i64 %end, i64 %thread)
  br label %claim

done:
  ret void
}

declare i64 @llvm.umax.i64(i64, i64)
declare i64 @llvm.smin.i64(i64, i64)
