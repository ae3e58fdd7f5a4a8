CLANG ?= clang
OUT ?= port-guard.wasm

$(OUT): port-guard.c
	$(CLANG) --target=wasm32 -std=c11 -Os -Wall -Wextra -Werror -nostdlib -Wl,--no-entry,--strip-all -o $@ $<
