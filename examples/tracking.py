"""Send every metric to MLflow and to Weights & Biases, both offline. Each needs only a callback.

pip install mlflow wandb; python examples/tracking.py; mlflow ui --backend-store-uri sqlite:///mlflow.db
"""

import mlflow
import wandb

import upswing as up

trainer = up.Trainer("upswing/CartPole-v1", seed=0)
mlflow.set_tracking_uri("sqlite:///mlflow.db")

with mlflow.start_run(), wandb.init(mode="offline") as run:

    def send(metrics):
        mlflow.log_metrics(metrics, step=metrics["steps"])
        run.log(metrics, step=metrics["steps"])

    trainer.train(4096, callback=send)
    print(f"Sent a return of {run.summary['return']:.3f}")
