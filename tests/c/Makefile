# Builds the C without Python, warnings being errors, and runs cases.c and pool.c. The top Makefile calls it.
# TARGET chooses a compiler and a way to run what it makes.
TARGET ?= gcc
ROOT := ../..
OUT := $(ROOT)/build/c/$(TARGET)
RECORD := $(ROOT)/build/c/record.bin

compiler := $(TARGET)
flags := -O3
libraries := -lm -pthread
avx2 := -mavx2 -mfma
avx512 := -mavx512f -mavx512dq -mavx512bw -mavx512vl -mfma
avx512_bf16 := $(avx512) -mavx512bf16
avx2_vnni = $(avx2)
avx512_vnni := $(avx512) -mavx512vnni
ifeq ($(TARGET),no-avx)
  compiler := gcc
  OUT := $(ROOT)/build/c/gcc
  launcher := qemu-x86_64 -cpu Nehalem
else ifneq ($(filter aarch64 no-dotprod i8mm,$(TARGET)),)
  compiler := aarch64-linux-gnu-gcc
  OUT := $(ROOT)/build/c/aarch64
  libraries += -static
  cpu.aarch64 := neoverse-n1
  cpu.no-dotprod := cortex-a53
  cpu.i8mm := max
  launcher := qemu-aarch64 -cpu $(cpu.$(TARGET))
  avx2 :=
  avx512 :=
  avx512_bf16 :=
  avx512_vnni :=
  flags += -DFS_BUILDS_DOTPROD
  neon_dotprod := -march=armv8.2-a+dotprod
else ifeq ($(TARGET),windows)
  compiler := x86_64-w64-mingw32-gcc
  # This compiler cannot align its stack for AVX.
  flags += -Wa,-muse-unaligned-vector-move
  libraries := -static
  suffix := .exe
  launcher := WINEDEBUG=-all WINEPREFIX=$(abspath $(OUT))/wine wine
else ifeq ($(TARGET),thread-sanitizer)
  compiler := gcc
  flags := -O1 -g -fsanitize=thread
  # Older sanitizers cannot cope with the wider address randomisation of newer kernels.
  launcher := TSAN_OPTIONS=halt_on_error=1 setarch -R
endif

HEADERS := $(wildcard $(ROOT)/csrc/*.h $(ROOT)/csrc/*/*.h)
OBJECTS := $(patsubst $(ROOT)/csrc/%.c,$(OUT)/%.o,$(wildcard $(ROOT)/csrc/*/*.c))
COMPILE := $(compiler) -std=c11 $(flags) -ffp-contract=off -fno-math-errno -Wall -Wextra -Wpedantic -Wshadow -Werror -I$(ROOT)/csrc

.PHONY: check record
.SECONDARY:

check: $(OUT)/cases$(suffix) $(OUT)/pool$(suffix)
	$(launcher) $(OUT)/cases$(suffix) check $(RECORD)
	$(launcher) $(OUT)/pool$(suffix)

record: $(OUT)/cases$(suffix)
	$(launcher) $< record $(RECORD)

$(OUT)/%.o: $(ROOT)/csrc/%.c $(HEADERS)
	@mkdir -p $(@D)
	$(COMPILE) $($(basename $(<F))) -c $< -o $@

$(OUT)/%$(suffix): %.c $(OBJECTS)
	$(COMPILE) $^ $(libraries) -o $@
