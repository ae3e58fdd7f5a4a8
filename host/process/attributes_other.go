//go:build !linux

package process

import "syscall"

// Servers and agents run only on Linux; elsewhere this package is linked for the commands alone.
func childAttributes() *syscall.SysProcAttr { return &syscall.SysProcAttr{Setpgid: true} }
