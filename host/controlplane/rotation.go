package controlplane

import (
	"context"
	"encoding/pem"
	"path/filepath"

	"go.uber.org/fx"

	"github.com/postern-project/postern/host/admin"
	"github.com/postern-project/postern/host/atomicfile"
	certs "github.com/postern-project/postern/host/certificates"
	"github.com/postern-project/postern/host/controlplane/internal/rotateca"
	"github.com/postern-project/postern/host/health"
	"github.com/postern-project/postern/host/pki"
)

// caRotation serves postern certificate rotate-ca.
var caRotation = fx.Provide(
	rotateca.New,
	func(c *ControlPlane) rotateca.Programs { return rotating{c} },
	func(s *rotateca.Server) (admin.Outs, health.Out) {
		return admin.Outs{Routes: []admin.Route{admin.Stream(certs.RotateCAPath, s.Rotate), admin.JSON(certs.CAStatusPath, s.Status)}},
			health.Out{Check: health.Check{Name: "CA rotation", Report: s.Report}}
	},
)

// signerFile holds only the certificate that signs now: the controller manager refuses a file with two.
func (c *ControlPlane) signerFile(ca *pki.CA) string {
	return c.mergedFile("signing-" + filepath.Base(ca.CertFile))
}

// rotating implements rotateca.Programs.
type rotating struct{ *ControlPlane }

func (r rotating) WriteCAFiles() error {
	for _, ca := range []*pki.CA{r.authorities.Client, r.authorities.NodeServing} {
		if err := atomicfile.Write(r.signerFile(ca), pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: ca.Current().Cert.Raw}), 0o600); err != nil {
			return err
		}
	}
	return r.writeAdminKubeconfig()
}

// Restart is needed because the API server reads the service-account keys and the CAs of etcd and of the kubelets
// only at its start. So do the other two with the server's CA, and the controller manager with its signing key.
func (r rotating) Restart(ctx context.Context) error {
	// The flags stay the same, but making them writes the files that join the user's CAs to ours.
	if _, err := r.apiServerFlags(r.store.Access()); err != nil {
		return err
	}
	// Without their API server they would exit again and again, and back off.
	r.StopComponents(ctx)
	r.components = nil
	if err := r.store.ReloadAuthorities(ctx); err != nil {
		return err
	}
	if err := r.api.RestartAndWait(ctx); err != nil {
		return err
	}
	return r.StartComponents(ctx)
}
