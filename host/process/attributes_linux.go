package process

import "syscall"

// A group of its own keeps Ctrl-C from reaching a child before its turn to stop.
func childAttributes() *syscall.SysProcAttr {
	return &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
}
