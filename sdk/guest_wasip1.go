package sdk

import (
	"unsafe"

	"github.com/postern-project/postern/sdk/wire"
)

// Package variables keep both buffers alive while the host uses them.
var (
	input, output []byte
	policy        Policy
	reused        Request
)

//go:wasmimport postern log
func writeLog(level Level, message string)

//go:wasmexport postern_abi_v1
func abiVersion() {}

//go:wasmexport postern_buffer
func buffer(size uint32) unsafe.Pointer {
	input = make([]byte, size)
	return unsafe.Pointer(unsafe.SliceData(input))
}

//go:wasmexport postern_configure
func configure(size uint32) uint64 {
	var settingsJSON string
	for records := wire.NewReader(string(input[:size])); records.Next(); {
		if records.Tag == wire.TagSettings {
			settingsJSON = records.Value()
		}
	}
	var err error
	if policy, err = Configure([]byte(settingsJSON)); err != nil {
		return answer(wire.Append(nil, wire.TagRefusal, err.Error()))
	}
	return 0
}

//go:wasmexport postern_decide
func decide(size uint32) uint64 { return answer(policy(request(size)).AppendWire(output[:0])) }

//go:wasmexport postern_rank
func rank(size uint32) uint64 {
	if len(rankers) > 0 {
		if r := request(size); rankers[r.Ranking] != nil {
			return answer(AppendRank(output[:0], rankers[r.Ranking](r)))
		}
	}
	return 0
}

func request(size uint32) *Request {
	r, message := &reused, unsafe.String(unsafe.SliceData(input[:size]), size)
	if reuseRequests {
		reused = Request{}
	} else {
		r, message = new(Request), string(input[:size])
	}
	if err := r.parse(message); err != nil {
		panic(err)
	}
	return r
}

func answer(message []byte) uint64 {
	output = message
	return uint64(uintptr(unsafe.Pointer(unsafe.SliceData(message))))<<32 | uint64(len(message))
}
