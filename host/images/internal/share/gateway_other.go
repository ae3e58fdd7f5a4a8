//go:build !linux

package share

func gatewayHardware() string { return "" }
