from django.db import models


class ProductSales(models.Model):
    product_id = models.BigIntegerField(primary_key=True)
    name = models.CharField(max_length=100)
    units = models.PositiveIntegerField(default=0)
    revenue = models.DecimalField(max_digits=12, decimal_places=2, default=0)

    class Meta:
        verbose_name_plural = "product sales"

    def __str__(self) -> str:
        return f"{self.name}: {self.units} sold for {self.revenue}"
