package rotateca

import (
	"context"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/postern-project/postern/host/pki"
)

// updateObjects sees to the copies of the old keys' work that Kubernetes keeps and would never replace.
func (c *command) updateObjects(ctx context.Context, step pki.Step) error {
	switch step.Stage() {
	case pki.Reissuing:
		if err := persist(ctx, c.emptyTokenSecrets); err != nil {
			return err
		}
		return persist(ctx, c.tokenSecretsFilled)
	case pki.Settled:
		return persist(ctx, c.resetExtensionTrust)
	default:
		return nil
	}
}

func (c *command) tokenSecrets(ctx context.Context) ([]corev1.Secret, error) {
	list, err := c.p.API.CoreV1().Secrets("").List(ctx, metav1.ListOptions{FieldSelector: "type=" + string(corev1.SecretTypeServiceAccountToken)})
	if err != nil {
		return nil, fmt.Errorf("list the Secrets that hold service-account tokens: %w", err)
	}
	return list.Items, nil
}

// emptyTokenSecrets has the controller manager sign each long-lived token again.
func (c *command) emptyTokenSecrets(ctx context.Context) error {
	secrets, err := c.tokenSecrets(ctx)
	for _, secret := range secrets {
		name := secret.Namespace + "/" + secret.Name
		if secret.Immutable != nil && *secret.Immutable {
			c.say("  Secret %s is immutable, so its token will end; make it anew.", name)
			continue
		}
		_, err := c.p.API.CoreV1().Secrets(secret.Namespace).Patch(ctx, secret.Name, types.MergePatchType, []byte(`{"data":{"token":null}}`), metav1.PatchOptions{})
		if err != nil && !apierrors.IsNotFound(err) {
			return fmt.Errorf("renew the token in Secret %s: %w", name, err)
		}
		c.say("  Secret %s gets a new token; copies of the old one will end.", name)
	}
	return err
}

func (c *command) tokenSecretsFilled(ctx context.Context) error {
	secrets, err := c.tokenSecrets(ctx)
	for _, secret := range secrets {
		if len(secret.Data[corev1.ServiceAccountTokenKey]) == 0 && (secret.Immutable == nil || !*secret.Immutable) {
			return fmt.Errorf("the controller manager has put no token in Secret %s/%s; see its log, or delete the Secret", secret.Namespace, secret.Name)
		}
	}
	return err
}

// resetExtensionTrust deletes the ConfigMap that tells aggregated APIs which CAs to trust.
// API servers only ever add to it, and write it anew when it is gone.
func (c *command) resetExtensionTrust(ctx context.Context) error {
	const name = "extension-apiserver-authentication"
	if err := c.p.API.CoreV1().ConfigMaps(metav1.NamespaceSystem).Delete(ctx, name, metav1.DeleteOptions{}); err != nil && !apierrors.IsNotFound(err) {
		return fmt.Errorf("drop the old CAs from ConfigMap kube-system/%s: %w", name, err)
	}
	return nil
}
