package revoke

import (
	"cmp"
	"context"
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
)

// readableSecrets returns what the Node authorizer lets a node read: the Secrets of its pods and of their volumes.
func (c Commands) readableSecrets(ctx context.Context, node string) (secrets []string, err error) {
	pods, err := c.podsOn(ctx, node)
	if err != nil {
		return nil, err
	}
	claims := map[string]bool{}
	for _, pod := range pods {
		secrets = append(secrets, secretsIn(&pod.Spec, pod.Namespace)...)
		for _, volume := range pod.Spec.Volumes {
			if claim := volume.PersistentVolumeClaim; claim != nil {
				claims[pod.Namespace+"/"+claim.ClaimName] = true
			} else if volume.Ephemeral != nil {
				claims[pod.Namespace+"/"+pod.Name+"-"+volume.Name] = true
			}
		}
	}
	if len(claims) == 0 {
		return secrets, nil
	}
	volumes, err := c.Client.CoreV1().PersistentVolumes().List(ctx, metav1.ListOptions{})
	if err != nil {
		return nil, fmt.Errorf("list its volumes: %w", err)
	}
	for _, volume := range volumes.Items {
		if claim := volume.Spec.ClaimRef; claim != nil && claims[claim.Namespace+"/"+claim.Name] {
			if csi := volume.Spec.CSI; csi != nil {
				csi.ControllerPublishSecretRef, csi.ControllerExpandSecretRef = nil, nil // these never reach a node
			}
			secrets = append(secrets, secretsIn(&volume.Spec, claim.Namespace)...)
		}
	}
	return secrets, nil
}

// secretsIn goes by the API's naming of fields, which holds for each of the dozens of places that can name a Secret.
func secretsIn[Spec corev1.PodSpec | corev1.PersistentVolumeSpec](spec *Spec, namespace string) (secrets []string) {
	tree, _ := runtime.DefaultUnstructuredConverter.ToUnstructured(spec) // it cannot fail for an API type
	var walk func(field string, value any)
	walk = func(field string, value any) {
		switch value := value.(type) {
		case []any:
			for _, item := range value {
				walk(field, item)
			}
		case map[string]any:
			text := func(key string) string { s, _ := value[key].(string); return s }
			if name := text("secretName"); name != "" {
				secrets = append(secrets, cmp.Or(text("secretNamespace"), namespace)+"/"+name)
			} else if name := text("name"); name != "" && strings.Contains(strings.ToLower(field), "secret") {
				secrets = append(secrets, cmp.Or(text("namespace"), namespace)+"/"+name)
			}
			for key, item := range value {
				walk(key, item)
			}
		}
	}
	walk("", tree)
	return secrets
}
