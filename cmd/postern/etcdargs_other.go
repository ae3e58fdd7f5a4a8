//go:build !linux

package main

import "github.com/postern-project/postern/host/config"

func checkEtcdArgs(cfg *config.Config) (warnings []string, err error) {
	if len(cfg.EtcdArg) > 0 {
		warnings = []string{"etcd-arg is not checked here, since etcd is built in on Linux alone"}
	}
	return warnings, nil
}
