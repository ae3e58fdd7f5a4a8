package controlplane

import (
	"cmp"
	"fmt"
	"net"

	"github.com/postern-project/postern/host/config"
	"github.com/postern-project/postern/host/internal/cmdline"
	"github.com/postern-project/postern/host/process"
	"github.com/postern-project/postern/host/unixsock"
)

const (
	apiServer         = "kube-apiserver"
	controllerManager = "kube-controller-manager"
	scheduler         = "kube-scheduler"
)

// Programs holds the path of each program that is to run, by name.
type Programs map[string]string

// FindPrograms locates the programs, and checks what would make them fail at once.
func FindPrograms(cfg *config.Config) (Programs, error) {
	for _, socket := range []string{cfg.EgressSocket, cfg.EgressControlPlaneSocket} {
		if len(socket) > unixsock.MaxPath {
			return nil, fmt.Errorf("the egress socket's path %s is longer than the %d bytes that the API server can dial; set a shorter egress-socket or egress-controlplane-socket", socket, unixsock.MaxPath)
		}
	}
	if _, err := groupID(cfg.WriteKubeconfigGroup); err != nil {
		return nil, err
	}
	programs := Programs{}
	for _, program := range []struct {
		name, port string
		disabled   bool
		args       []string
	}{
		{apiServer, "", false, nil},
		{controllerManager, "10257", cfg.DisableControllerManager, cfg.KubeControllerManagerArg},
		{scheduler, "10259", cfg.DisableScheduler, cfg.KubeSchedulerArg},
	} {
		if program.disabled {
			continue
		}
		var err error
		if programs[program.name], err = process.Find(cfg.KubeBinDir, program.name); err != nil {
			return nil, err
		}
		flags := cmdline.Parse(program.args)
		if port := cmp.Or(flags.Value("secure-port"), program.port); port != "" && port != "0" {
			address := net.JoinHostPort(cmp.Or(flags.Value("bind-address"), loopback.String()), port)
			if err := checkFree(address, "set "+program.name+"-arg to secure-port=PORT"); err != nil {
				return nil, err
			}
		}
	}
	return programs, nil
}
