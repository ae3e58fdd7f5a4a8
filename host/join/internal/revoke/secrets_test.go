package revoke

import (
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/yaml"
)

func TestEveryWayOfNamingASecretIsFound(t *testing.T) {
	var spec corev1.PodSpec
	if err := yaml.UnmarshalStrict([]byte(`
imagePullSecrets: [{name: a}]
initContainers: [{name: secret, envFrom: [{secretRef: {name: b}}, {configMapRef: {name: other}}]}]
ephemeralContainers: [{name: debug, env: [{name: SECRET, valueFrom: {secretKeyRef: {name: c, key: k}}}]}]
volumes:
- {name: secret, secret: {secretName: d}}
- {name: v, projected: {sources: [{secret: {name: e}}, {configMap: {name: other}}]}}
- {name: w, csi: {driver: x, nodePublishSecretRef: {name: f}}}
`), &spec); err != nil {
		t.Fatal(err)
	}
	volume := corev1.PersistentVolumeSpec{PersistentVolumeSource: corev1.PersistentVolumeSource{
		CSI: &corev1.CSIPersistentVolumeSource{NodeStageSecretRef: &corev1.SecretReference{Namespace: "storage", Name: "g"}},
	}}
	got := with(secretsIn(&spec, "shop"), secretsIn(&volume, "shop")...)
	if want := []string{"shop/a", "shop/b", "shop/c", "shop/d", "shop/e", "shop/f", "storage/g"}; !slices.Equal(got, want) {
		t.Errorf("got %v", got)
	}
}
