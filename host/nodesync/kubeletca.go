package nodesync

import (
	"context"
	"log/slog"
	"os"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	applycorev1 "k8s.io/client-go/applyconfigurations/core/v1"

	"github.com/postern-project/postern/host/background"
	"github.com/postern-project/postern/host/controllers"
	"github.com/postern-project/postern/host/internal/retry"
	"github.com/postern-project/postern/host/pki"
)

const kubeletCAName = "kubelet-serving-ca"

// kubeletCA publishes the authority of the kubelets' certificates, for pods that read from kubelets.
// It stays out of kube-root-ca.crt: nodes choose the names in those certificates, and could pass for the API server.
type kubeletCA struct {
	file string
	log  *slog.Logger
}

func provideKubeletCA(authorities *pki.Authorities, log *slog.Logger) controllers.Out {
	return controllers.Out{Controller: kubeletCA{authorities.NodeServing.CertFile, log}}
}

func (kubeletCA) Name() string { return "kubelet-ca" }

func (k kubeletCA) Register(r *controllers.Registry) error {
	configMaps := r.Client().CoreV1().ConfigMaps(metav1.NamespaceSystem)
	publish := func(ctx context.Context) error {
		authority, err := os.ReadFile(k.file)
		if err != nil {
			return err
		}
		have, err := configMaps.Get(ctx, kubeletCAName, metav1.GetOptions{})
		if err == nil && have.Data["ca.crt"] != string(authority) || apierrors.IsNotFound(err) {
			want := applycorev1.ConfigMap(kubeletCAName, metav1.NamespaceSystem).WithData(map[string]string{"ca.crt": string(authority)})
			_, err = configMaps.Apply(ctx, want, metav1.ApplyOptions{FieldManager: "postern", Force: true})
		}
		return err
	}
	policy := retry.Policy{Pause: time.Second, MaxPause: time.Minute, Log: k.log, Warning: "Cannot publish the kubelets' CA; trying again", Quiet: time.Minute}
	return r.Lead(func(ctx context.Context) {
		for running := true; running; running = background.Pause(ctx, time.Minute) {
			_ = retry.Do(ctx, policy, func() error { return publish(ctx) })
		}
	})
}
